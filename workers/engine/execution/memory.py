"""Sizes the KV pool from a worker's share of memory, less the weights and a worst-case step."""

import psutil
import torch

from volery.kernels.reference import QUERY_SLICE
from volery.protos.api.errors import SetupError
from volery.protos.api.sampling import MAX_LISTED_IDS
from volery.workers.host import usable_memory
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

# Prompt logprobs go through the head this many rows at a time: a step's worth would take gigabytes.
LOGPROB_ROWS = 128
_GB = 1e9


def step_bytes(decoder: Decoder, max_running: int, max_step_tokens: int) -> int:
    """An upper bound on the memory that one step needs beyond the weights and the pool.

    It is calculated and not measured, so that it covers the reference kernels too, and does not
    depend on what other workers on the device are doing at the time. Every element counts 4 bytes.
    """
    c = decoder.config
    q_width = c.heads * c.head_dim
    layer = max_step_tokens * (6 * c.hidden + c.qkv_width + 5 * q_width + 4 * c.intermediate)
    # The reference gathers a sequence's keys and values, and scores a slice of its queries.
    attention = len(decoder.rope) * (5 * q_width + 4 * c.heads * QUERY_SLICE)
    attention *= not decoder.kernels.own_attention
    # Logits, their copies for logprobs and for the draw, and a sort or the reference's int64 noise.
    sampling = c.vocab_size * max(12 * min(max_running, max_step_tokens), 3 * LOGPROB_ROWS)
    entries = min(c.vocab_size, 2 * (len(decoder.rope) + MAX_LISTED_IDS))
    penalties = 5 * max_running * entries  # while the table grows
    return 4 * (max_step_tokens * c.hidden + layer + attention + sampling + penalties)


def kv_dtype(decoder: Decoder, options: EngineOptions) -> torch.dtype:
    if options.kv_dtype == "auto":
        return decoder.kernels.dtype
    if decoder.kernels.device.type != "cpu":
        raise SetupError("kv_dtype is for a CPU; on a GPU the KV cache has the type of dtype")
    return torch.float16


def pool_blocks(
    decoder: Decoder, options: EngineOptions, step_tokens: int, share: float, spare_bytes: int
) -> int:
    """`share` is this worker's part of the device, which others may be filling at the same time."""
    device = decoder.kernels.device
    total, free, own = device_memory(device)
    own += decoder.tp_group.buffer_bytes if decoder.tp_group else 0
    reserve = step_bytes(decoder, options.max_running, step_tokens) + spare_bytes
    elements = decoder.kv_bytes_per_token // decoder.kernels.dtype.itemsize * options.block_size
    block_bytes = elements * kv_dtype(decoder, options).itemsize

    if options.kv_tokens:
        blocks = options.kv_tokens // options.block_size
        if blocks * block_bytes > free:
            raise SetupError(
                f"kv_tokens {options.kv_tokens} needs {blocks * block_bytes / _GB:.1f} GB, "
                f"and {free / _GB:.1f} GB are free"
            )
        return blocks

    fraction = options.memory_fraction or (0.9 if device.type == "cuda" else 0.5)
    allowed = min(total * fraction * share, own + free)
    blocks = int(allowed - own - reserve) // block_bytes
    if blocks < 1:
        raise SetupError(
            f"no memory is left for a KV pool: the worker may use {allowed / _GB:.1f} GB, holds "
            f"{own / _GB:.1f} GB and needs {reserve / _GB:.1f} GB to work in; raise "
            "memory_fraction, or lower max_running, max_step_tokens or max_context"
        )
    # More than every slot at full length would be a cache that few could fill.
    return min(blocks, options.max_running * -(-len(decoder.rope) // options.block_size))


def device_memory(device: torch.device) -> tuple[int, int, int]:
    """Bytes in all, free, and held by this process."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        context = int(0.7 * _GB)  # CUDA's and cuBLAS's own, which torch does not count
        return total, free, torch.cuda.memory_reserved(device) + context
    return *usable_memory(), psutil.Process().memory_info().rss
