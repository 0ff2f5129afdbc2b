"""Packed prefill: the part of a model node that runs its prompts through the decoder.

A request is one sequence in the KV cache, with no padding:

    [ opening | shared | prompt 0's own | prompt 1's own | ... ]
      at load   once     each sees the shared tokens and itself: the rest is its gap

The spare tokens of a padded batch write to a spare block.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels
from volery.workers.kv.cache import KVCache
from volery.workers.kv.layout import KVLayout
from volery.workers.models.decoder import Decoder
from volery.workers.pipelines.graphs import layers
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Stage, extended
from volery.workers.pipelines.nodes.packing import (
    POSITIONS,
    STARTS,
    TOKENS,
    VOCABULARY,
    BatchShape,
    Packed,
    PackedPass,
)
from volery.workers.pipelines.nodes.template import TemplateNode, common_length, shared_length
from volery.workers.pipelines.runtime.program import Register, Size

BLOCK = 16

_BLOCKS, _OPENING_BLOCKS = Size("blocks", 40), Size("opening", 2)


class Prefill(PackedPass):
    def __init__(
        self,
        node: str,
        stage: Stage,
        decoder: Decoder,
        template: TemplateNode,
        *,
        every_state: bool = False,
        steps: int = 0,
        beam_slots: int = 0,
        request_counts: Sequence[int] = (1, 8, 64, 256),
    ) -> None:
        """With no `steps` to follow, no layer's KV is needed again, and one cache serves all."""
        super().__init__(node, stage, decoder, template, request_counts)
        self._opening, requests = template.opening, stage.spec.max_batch
        k, c, program = decoder.kernels, decoder.config, stage.program
        ropes = c.rope_tables(template.max_tokens + steps, k.device)
        layout = KVLayout.of(decoder, BLOCK, stage.kv_dtype)
        openings, self._opening_states = _compute_opening(decoder, layout, self._opening, ropes)
        self._opening_blocks = openings[0].shape[1]

        # Layers that have the same key here have the same cache.
        users = [i if steps else (x.kv_heads, x.head_dim) for i, x in enumerate(c.layers)]
        owners = dict(zip(users, c.layers, strict=True))
        layout = layout._replace(layers=tuple(owners.values()))
        blocks = layout.blocks_for(self.max_tokens) + requests * (self._opening_blocks + 1)
        cache = KVCache(layout, blocks + layout.blocks_for(beam_slots))
        self._spare_slot, self.first_beam_slot = cache.spare_slot, blocks * BLOCK
        self.buffer_bytes = sum(x.nbytes for x in (*openings, *set(ropes), self._opening_states))
        self.buffer_bytes += cache.nbytes

        caches = {
            user: program.constant(x, {1: _BLOCKS})
            for user, x in zip(owners, cache.layers, strict=True)
        }
        tables = {x: program.constant(x, {0: POSITIONS}) for x in dict.fromkeys(ropes)}
        self._caches, self._ropes = [caches[x] for x in users], [tables[x] for x in ropes]
        self._embedding = program.constant(decoder.embedding, {0: VOCABULARY})
        ints = partial(program.register, torch.int32)
        self.ends = {"norm_weight": program.constant(decoder.final_norm)}
        self.slots = ints(TOKENS)
        self.kv_lens, self._table_starts = ints(REQUESTS), ints(REQUESTS)
        self._query_starts, self._gaps = ints(STARTS), ints(TOKENS, 2)
        self._opening_targets = ints(REQUESTS, _OPENING_BLOCKS)
        table = torch.arange(blocks, dtype=torch.int32)  # a request's blocks lie side by side
        self._block_table = program.constant(table, {0: Size("table", 40)})

        shared = {"query_starts": self._query_starts, "gaps": self._gaps}
        shared["opening_targets"] = self._opening_targets
        inputs = [shared | {"opening": program.constant(x, {1: _OPENING_BLOCKS})} for x in openings]
        if not every_state:
            inputs[-1]["rows"] = self._pooled_rows
        self._call_layers(layers.prefill_layer, k, inputs)

    def call_decoder(self, kernels: Kernels, **batch: Register) -> None:
        """Add calls that run the decoder again, on what `token_ids` and the like hold by then."""
        self._call_layers(layers.layer, kernels, [batch] * len(self._weights))

    def opening_sums(self) -> Tensor:
        k, norm = self._network.kernels, self._program.constants[self.ends["norm_weight"]]
        states = k.rms_norm(self._opening_states, norm, self._network.config.vocabulary.eps).float()
        return torch.cat([torch.zeros_like(states[:1]), states.cumsum(0)])

    def pack(self, prompts: Sequence[list[int]]) -> Packed:
        prompts = list(prompts) or [[0]]
        shared = shared_length(prompts)
        reused = common_length(self._opening, prompts[0][:shared])
        pieces = [prompts[0][reused:shared], *(prompt[shared:] for prompt in prompts)]
        sizes = np.array(list(map(len, pieces)))
        ends = sizes.cumsum()
        self._check_total(ends[-1])
        gap_ends = np.maximum(reused + ends - sizes, shared).repeat(sizes)
        return Packed(
            token_ids=np.concatenate([np.array(piece, np.int32) for piece in pieces]),
            positions=reused + np.arange(ends[-1]) - (gap_ends - shared),
            gaps=np.stack([np.full_like(gap_ends, shared), gap_ends], axis=1),
            owners=np.arange(-1, len(prompts)).repeat(sizes),
            reused=reused,
            lengths=list(map(len, prompts)),
            pooled_rows=ends[1:] - 1,
        )

    def feed(self, batch: list[Packed], shape: BatchShape) -> Feed:
        starts = np.cumsum([0, *(len(p.token_ids) for p in batch)])
        kv_lens = np.array([p.reused + len(p.token_ids) for p in batch])
        blocks = np.maximum(-(-kv_lens // BLOCK), self._opening_blocks)
        table_starts = blocks.cumsum() - blocks
        slots = [
            start * BLOCK + np.arange(p.reused, length)
            for p, start, length in zip(batch, table_starts, kv_lens, strict=True)
        ]
        tokens, requests, _ = shape
        table_starts = extended(table_starts, requests)
        return super().feed(batch, shape) | {
            self.slots: extended(np.concatenate(slots), tokens, self._spare_slot),
            self._gaps: extended(np.concatenate([p.gaps for p in batch]), tokens),
            self._query_starts: extended(starts, requests + 1),
            self.kv_lens: extended(kv_lens, requests),
            self._table_starts: table_starts,
            self._opening_targets: table_starts[:, None] + np.arange(self._opening_blocks),
        }

    def _sizes(self, shape: BatchShape) -> dict[Size, int]:
        own = {STARTS: shape.requests + 1, _OPENING_BLOCKS: self._opening_blocks}
        return super()._sizes(shape) | own

    def _call_layers(
        self, function: Callable[..., object], kernels: Kernels, inputs: list[dict[str, Register]]
    ) -> None:
        """The embedding, and then each layer with its further `inputs`."""
        call, decoder = partial(self._program.call, self._node), self._network
        embedding = partial(layers.embedding, decoder.kernels, decoder.config.vocabulary)
        call(embedding, [self.x], token_ids=self.token_ids, table=self._embedding)
        for i, (layer, own) in enumerate(zip(decoder.layers, inputs, strict=True)):
            spec = replace(layer.spec, window=0)  # which the bounds keep all prompts within
            call(partial(function, kernels, spec), [self.x], **self._layer_inputs(i), **own)

    def _layer_inputs(self, i: int) -> dict[str, Register]:
        return self._weights[i] | {
            "x": self.x,
            "cache": self._caches[i],
            "rope": self._ropes[i],
            "positions": self.positions,
            "slots": self.slots,
            "kv_lens": self.kv_lens,
            "table_starts": self._table_starts,
            "block_table": self._block_table,
        }


@torch.no_grad()
def _compute_opening(
    decoder: Decoder, layout: KVLayout, ids: list[int], ropes: tuple[Tensor, ...]
) -> tuple[list[Tensor], Tensor]:
    """Each layer's KV of the opening, in at least one block, and its final states."""
    ids = ids or [0]
    count = len(ids)
    cache = KVCache(layout, blocks := layout.blocks_for(count))
    token_ids = torch.tensor(ids, dtype=torch.int32, device=decoder.kernels.device)
    batch = PagedBatch.of(
        decoder.kernels.device,
        positions=range(count),
        slots=range(count),
        query_starts=[0, count],
        kv_lens=[count],
        table_starts=[0],
        block_table=range(blocks),
    )
    batches = [batch] * (1 + decoder.config.pages.num_window_tables)
    states = replace(decoder, ropes=ropes).forward(token_ids, batches, cache.layers)
    return cache.export_blocks(range(blocks)), states
