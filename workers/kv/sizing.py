"""Gives an engine the KV cache that its share of the device has room for."""

import torch

from volery.protos.api.errors import SetupError
from volery.workers.devices import device_memory
from volery.workers.kv.cache import KVCache
from volery.workers.kv.layout import KVLayout
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

_GB = 1e9


def allocate_cache(
    decoder: Decoder, options: EngineOptions, share: float, reserve_bytes: int
) -> KVCache:
    """`share` is this worker's part of the device, which others may be filling at the same time.

    `reserve_bytes` of that stay free. Tensor-parallel ranks get equal caches.
    """
    options.check_device(on_gpu=decoder.on_gpu)
    dtype = torch.float16 if options.kv_dtype == "float16" else None
    layout = KVLayout.of(decoder, options.block_size, dtype)
    num_blocks = _num_blocks(decoder, layout, options, share, reserve_bytes)
    return KVCache(layout, decoder.tp_group.min(num_blocks) if decoder.tp_group else num_blocks)


def _num_blocks(
    decoder: Decoder, layout: KVLayout, options: EngineOptions, share: float, reserve: int
) -> int:
    total, free, own = device_memory(layout.device)
    own += decoder.tp_group.buffer_bytes if decoder.tp_group else 0
    block_bytes = layout.bytes_per_token * layout.block_size
    if options.kv_tokens:
        blocks = options.kv_tokens // layout.block_size
        if blocks * block_bytes > free:
            raise SetupError(
                f"kv_tokens {options.kv_tokens} needs {blocks * block_bytes / _GB:.1f} GB, "
                f"and {free / _GB:.1f} GB are free"
            )
        return blocks

    fraction = options.memory_fraction or (0.9 if layout.device.type == "cuda" else 0.5)
    allowed = min(total * fraction * share, own + free)
    blocks = int(allowed - own - reserve) // block_bytes
    if blocks < 1:
        raise SetupError(
            f"no memory is left for a KV pool: the worker may use {allowed / _GB:.1f} GB, holds "
            f"{own / _GB:.1f} GB and needs {reserve / _GB:.1f} GB to work in; raise "
            "memory_fraction, or lower max_running, max_step_tokens or max_context"
        )
    # More than every slot at full length would be a cache that few could fill.
    return min(blocks, options.max_running * layout.blocks_for(decoder.max_context))
