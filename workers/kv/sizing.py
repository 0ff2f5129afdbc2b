"""Gives an engine the KV cache that its share of the device has room for."""

import logging

from volery.protos.api.errors import SetupError
from volery.workers.devices import device_memory
from volery.workers.kv.cache import KVCache
from volery.workers.kv.layout import KVLayout
from volery.workers.kv.pool import PagePool, block_bytes, snapshot_pages
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

logger = logging.getLogger(__name__)

_GB = 1e9
_MOST_FOR_STATES = 1 / 3  # of the memory that running sequences' states share with the pool


def allocate_cache(
    decoder: Decoder, options: EngineOptions, share: float, reserve_bytes: int
) -> tuple[KVCache, int]:
    """The cache, and the most sequences that can run on it.

    `share` is this worker's part of the device, which others may be filling at the same time.

    `reserve_bytes` of that stay free. Tensor-parallel ranks get equal caches.
    """
    options.check_device(on_gpu=decoder.on_gpu)
    layout = KVLayout.of_engine(decoder, options)
    plan = decoder.config.pages
    sizes = _sizes(decoder, layout, options, share, reserve_bytes)
    num_blocks, running = map(decoder.tp_group.min, sizes) if decoder.tp_group else sizes
    if running < options.max_running:
        logger.warning(
            "at most %d sequences run at once, as their states must fit in memory", running
        )
    if num_blocks <= snapshot_pages(layout, plan):
        logger.warning("no prefix will be cached, as the KV pool cannot hold one snapshot")
    if not (plan.window or layout.state_floats):
        return KVCache(layout, num_blocks), running
    step_tokens = options.step_tokens(decoder.on_gpu)
    return PagePool(layout, plan, num_blocks, running, step_tokens), running


def _sizes(
    decoder: Decoder, layout: KVLayout, options: EngineOptions, share: float, reserve: int
) -> tuple[int, int]:
    total, free, own = device_memory(layout.device)
    own += decoder.tp_group.buffer_bytes if decoder.tp_group else 0
    fraction = options.memory_fraction or (0.9 if layout.device.type == "cuda" else 0.5)
    allowed = min(total * fraction * share, own + free)
    room, block = int(allowed - own - reserve), block_bytes(layout, decoder.config.pages)
    running, snapshot_blocks = options.max_running, snapshot_pages(layout, decoder.config.pages)
    if state := snapshot_blocks * block:
        running = max(min(running, int(room * _MOST_FOR_STATES) // state), 1)

    if options.kv_tokens:
        blocks = options.kv_tokens // layout.block_size
        if (needed := blocks * block + running * state) > free:
            raise SetupError(
                f"kv_tokens {options.kv_tokens} needs {needed / _GB:.1f} GB, "
                f"and {free / _GB:.1f} GB are free"
            )
        return blocks, running

    if (blocks := (room - running * state) // block) < 1:
        raise SetupError(
            f"no memory is left for a KV pool: the worker may use {allowed / _GB:.1f} GB, holds "
            f"{own / _GB:.1f} GB and needs {reserve / _GB:.1f} GB to work in; raise "
            "memory_fraction, or lower max_running, max_step_tokens or max_context"
        )
    # More than every slot at full length, with its snapshots, would be a cache that few could fill.
    most = layout.blocks_for(decoder.max_context) + 4 * snapshot_blocks
    return min(blocks, options.max_running * most), running
