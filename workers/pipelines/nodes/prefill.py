"""Packed prefill: the part of a model node that runs its prompts through the decoder.

A request is one sequence in the KV cache, with no padding:

    [ opening | shared | prompt 0's own | prompt 1's own | ... ]
      at load   once     each sees the shared tokens and itself: the rest is its gap

For a CUDA graph, a batch is padded to one of a few shapes. Spare tokens belong to no request, and
write to a spare block. Spare requests have no tokens, and otherwise repeat the last, as do spare
prompts.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.kernels.reference import QUERY_SLICE, Kernels
from volery.protos.api.errors import InvalidRequest
from volery.workers.devices import round_up
from volery.workers.kv.cache import KVCache
from volery.workers.kv.layout import KVLayout
from volery.workers.models.decoder import Decoder
from volery.workers.pipelines.graphs import layers
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Stage, extended
from volery.workers.pipelines.nodes.template import TemplateNode, common_length, shared_length
from volery.workers.pipelines.runtime.program import Register, Size

BLOCK = 16

TOKENS, PROMPTS, STARTS = Size("tokens", 500), Size("prompts", 13), Size("starts", 4, least=2)
ENTRIES = Size("entries", 7)  # of a request's list of prompts
_BLOCKS, _OPENING_BLOCKS, _POSITIONS = Size("blocks", 40), Size("opening", 2), Size("positions", 99)

_LEAST_PADDED_TOKENS = 32
_MOST_PADDED_TOKENS = 4096  # with more, launches keep ahead of a GPU


class BatchShape(NamedTuple):
    tokens: int
    requests: int
    prompts: int


class Packed(NamedTuple):
    """One request's prompts. The arrays have an entry for each token that must be computed."""

    token_ids: NDArray[np.int32]
    positions: NDArray[np.int64]
    gaps: NDArray[np.int64]
    owners: NDArray[np.int64]  # the token's prompt, or -1 if it is shared
    reused: int  # tokens taken from the opening
    lengths: list[int]  # of each prompt
    last_rows: NDArray[np.int64]


class Prefill:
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
        """It leaves in `x` the final state of each prompt's last token, or else of every token.

        With no `steps` to follow, no layer's KV is needed again, and one cache serves them all.
        A batch is padded to one of the `request_counts`.
        """
        self._node, self._program, self.decoder = node, stage.program, decoder
        self._opening, self._bound = template.opening, template.max_total_tokens
        k, c, program = decoder.kernels, decoder.config, stage.program
        rope = c.rope_table(template.max_tokens + steps).to(k.device)
        openings, self.opening_states = _compute_opening(decoder, self._opening, rope)
        self._opening_blocks = openings[0].shape[1]

        requests, alone = stage.spec.max_batch, template.max_total_tokens
        self.max_tokens = max(alone, min(stage.pack_tokens, requests * alone))
        self._request_counts = sorted({min(count, requests) for count in request_counts})
        self._most_prompts = stage.spec.types[template.name].bound  # of one request
        layout = KVLayout.of(decoder, BLOCK)._replace(num_layers=c.num_layers if steps else 1)
        blocks = layout.blocks_for(self.max_tokens) + requests * (self._opening_blocks + 1)
        cache = KVCache(layout, blocks + layout.blocks_for(beam_slots))
        self._spare_slot, self.first_beam_slot = cache.spare_slot, blocks * BLOCK
        self.buffer_bytes = sum(x.nbytes for x in (*openings, rope, self.opening_states))
        self.buffer_bytes += cache.nbytes

        self._caches = [program.constant(layer, {1: _BLOCKS}) for layer in cache.layers]
        self._rope = program.constant(rope, {0: _POSITIONS})
        self._embedding = program.constant(decoder.embedding.weight, {0: Size("vocabulary", 99)})
        self._weights = [
            {name: program.constant(x) for name, x in layer.tensors().items()}
            for layer in decoder.layers
        ]
        ints = partial(program.register, torch.int32)
        self.x = program.register(k.dtype, TOKENS, c.layer.hidden)
        self.final_norm = program.constant(decoder.final_norm)
        self.token_ids, self.positions, self.slots = ints(TOKENS), ints(TOKENS), ints(TOKENS)
        self.kv_lens, self._table_starts = ints(REQUESTS), ints(REQUESTS)
        self._query_starts, self._gaps = ints(STARTS), ints(TOKENS, 2)
        self._last_rows = ints(PROMPTS)
        self._opening_targets = ints(REQUESTS, _OPENING_BLOCKS)
        table = torch.arange(blocks, dtype=torch.int32)  # a request's blocks lie side by side
        self._block_table = program.constant(table, {0: Size("table", 40)})

        self._first_call = len(program.instructions)
        shared = {"query_starts": self._query_starts, "gaps": self._gaps}
        shared["opening_targets"] = self._opening_targets
        inputs = [shared | {"opening": program.constant(x, {1: _OPENING_BLOCKS})} for x in openings]
        if not every_state:
            inputs[-1]["rows"] = self._last_rows
        self._call_layers(layers.prefill_layer, k, inputs)

    def end_span(self) -> None:
        """The prefill, with the calls that its node has added since, becomes one CUDA graph."""
        shapes = set()
        for requests in self._request_counts:
            tokens = 0
            while tokens < min(_MOST_PADDED_TOKENS, self.max_tokens, requests * self._bound):
                shapes.add(shape := self._padded(BatchShape(tokens + 1, requests, 0)))
                tokens = shape.tokens
        fixed = {_OPENING_BLOCKS: self._opening_blocks, ENTRIES: self._most_prompts}
        sizes = [
            {TOKENS: t, REQUESTS: r, STARTS: r + 1, PROMPTS: p} | fixed
            for t, r, p in sorted(shapes, reverse=True)
        ]
        self._program.end_span(self._first_call, sizes)

    def call_decoder(self, kernels: Kernels, **batch: Register) -> None:
        """Add calls that run the decoder again, on what `token_ids` and the like hold by then."""
        self._call_layers(layers.layer, kernels, [batch] * len(self._weights))

    def scratch_bytes(self, tokens: int) -> int:
        """A bound on a layer's live tensors, counting 4 bytes an element."""
        k, c = self.decoder.kernels, self.decoder.config.layer
        size = tokens * (5 * c.hidden + c.qkv_width + 2 * c.q_width + 4 * c.intermediate)
        if not k.own_attention:  # the reference gathers a request's keys and values
            size += tokens * (5 * c.q_width + 4 * c.heads * QUERY_SLICE)
        return 4 * size

    def pack(self, prompts: Sequence[list[int]]) -> Packed:
        """A request with no prompts gets one of a single token, as a graph cannot be empty."""
        prompts = list(prompts) or [[0]]
        shared = shared_length(prompts)
        reused = common_length(self._opening, prompts[0][:shared])
        pieces = [prompts[0][reused:shared], *(prompt[shared:] for prompt in prompts)]
        sizes = np.array(list(map(len, pieces)))
        ends = sizes.cumsum()
        if ends[-1] > self._bound:  # the template checks too, but a node may shorten what is shared
            problem = f"its prompts come to {ends[-1]} tokens; the bound is {self._bound}"
            raise InvalidRequest(self._node, f"{problem} (max_total_tokens)")
        gap_ends = np.maximum(reused + ends - sizes, shared).repeat(sizes)
        return Packed(
            token_ids=np.concatenate([np.array(piece, np.int32) for piece in pieces]),
            positions=reused + np.arange(ends[-1]) - (gap_ends - shared),
            gaps=np.stack([np.full_like(gap_ends, shared), gap_ends], axis=1),
            owners=np.arange(-1, len(prompts)).repeat(sizes),
            reused=reused,
            lengths=list(map(len, prompts)),
            last_rows=ends[1:] - 1,
        )

    def shape(self, batch: list[Packed], padded: bool) -> BatchShape:
        tokens, prompts = sum(len(p.token_ids) for p in batch), sum(len(p.lengths) for p in batch)
        exact = BatchShape(tokens, len(batch), prompts)
        return self._padded(exact) if padded else exact

    def feed(self, batch: list[Packed], shape: BatchShape) -> Feed:
        starts = np.cumsum([0, *(len(p.token_ids) for p in batch)])
        kv_lens = np.array([p.reused + len(p.token_ids) for p in batch])
        blocks = np.maximum(-(-kv_lens // BLOCK), self._opening_blocks)
        table_starts = blocks.cumsum() - blocks
        slots = [
            start * BLOCK + np.arange(p.reused, length)
            for p, start, length in zip(batch, table_starts, kv_lens, strict=True)
        ]
        last_rows = [p.last_rows + start for p, start in zip(batch, starts, strict=False)]
        tokens, requests, prompts = shape
        table_starts = extended(table_starts, requests)
        return {
            self.token_ids: extended(np.concatenate([p.token_ids for p in batch]), tokens),
            self.positions: extended(np.concatenate([p.positions for p in batch]), tokens),
            self.slots: extended(np.concatenate(slots), tokens, self._spare_slot),
            self._gaps: extended(np.concatenate([p.gaps for p in batch]), tokens),
            self._last_rows: extended(np.concatenate(last_rows), prompts),
            self._query_starts: extended(starts, requests + 1),
            self.kv_lens: extended(kv_lens, requests),
            self._table_starts: table_starts,
            self._opening_targets: table_starts[:, None] + np.arange(self._opening_blocks),
        }

    def _padded(self, exact: BatchShape) -> BatchShape:
        """Beyond the largest graph only requests are added, for the sake of a search's steps."""
        requests = next(count for count in self._request_counts if count >= exact.requests)
        if exact.tokens > _MOST_PADDED_TOKENS:
            return BatchShape(exact.tokens, requests, exact.prompts + requests - exact.requests)
        tokens = min(round_up(max(exact.tokens, _LEAST_PADDED_TOKENS, requests)), self.max_tokens)
        return BatchShape(tokens, requests, min(requests * self._most_prompts, tokens))

    def _call_layers(
        self, function: Callable[..., object], kernels: Kernels, inputs: list[dict[str, Register]]
    ) -> None:
        """The embedding, and then each layer with its further `inputs`."""
        call, decoder = partial(self._program.call, self._node), self.decoder
        embedding = partial(layers.embedding, decoder.kernels, decoder.config.vocabulary)
        call(embedding, [self.x], token_ids=self.token_ids, table=self._embedding)
        for i, (layer, own) in enumerate(zip(decoder.layers, inputs, strict=True)):
            call(partial(function, kernels, layer.spec), [self.x], **self._layer_inputs(i), **own)

    def _layer_inputs(self, i: int) -> dict[str, Register]:
        return self._weights[i] | {
            "x": self.x,
            "cache": self._caches[i % len(self._caches)],
            "rope": self._rope,
            "positions": self.positions,
            "slots": self.slots,
            "kv_lens": self.kv_lens,
            "table_starts": self._table_starts,
            "block_table": self._block_table,
        }


@torch.no_grad()
def _compute_opening(decoder: Decoder, ids: list[int], rope: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each layer's KV of the opening, in at least one block, and its final states."""
    ids = ids or [0]
    count, layout = len(ids), KVLayout.of(decoder, BLOCK)
    cache = KVCache(layout, blocks := layout.blocks_for(count))
    token_ids = torch.tensor(ids, dtype=torch.int32, device=rope.device)
    batch = PagedBatch.of(
        rope.device,
        positions=range(count),
        slots=range(count),
        query_starts=[0, count],
        kv_lens=[count],
        table_starts=[0],
        block_table=range(blocks),
    )
    states = replace(decoder, rope=rope).forward(token_ids, batch, cache.layers)
    return cache.export_blocks(range(blocks)), states
