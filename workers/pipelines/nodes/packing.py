"""What a model node's pass over its prompts has, whether through a decoder or an encoder.

Prompts lie end to end, with no padding. For a CUDA graph, a batch is padded to one of a few shapes.
Spare tokens belong to no request. Spare requests and prompts have no tokens, and otherwise repeat
the last.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.kernels.reference.attention import QUERY_SLICE
from volery.protos.api.errors import InvalidRequest
from volery.workers.devices import round_up
from volery.workers.models.network import Network
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Stage, extended
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Register, Size

TOKENS, PROMPTS, STARTS = Size("tokens", 500), Size("prompts", 13), Size("starts", 4, least=2)
ENTRIES = Size("entries", 7)  # of a request's list of prompts
POSITIONS, VOCABULARY = Size("positions", 99), Size("vocabulary", 98)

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
    owners: NDArray[np.int64]  # the token's prompt, or -1 if it is shared
    reused: int  # tokens taken from the opening
    lengths: list[int]  # of each prompt
    pooled_rows: NDArray[np.int64]  # each prompt's first or last token
    gaps: NDArray[np.int64] | None = None  # for a decoder
    types: NDArray[np.int64] | None = None  # for an encoder


class PackedPass:
    """It leaves in `x` the last layer's state of each prompt's pooled token, or of every token."""

    buffer_bytes: int
    ends: dict[str, Register]  # the final norm's tensors

    def __init__(
        self,
        node: str,
        stage: Stage,
        network: Network,
        template: TemplateNode,
        request_counts: Sequence[int] = (1, 8, 64, 256),
    ) -> None:
        """A batch is padded to one of the `request_counts`."""
        self._node, self._program, self._network = node, stage.program, network
        program, requests = stage.program, stage.spec.max_batch
        self._bound = alone = template.max_total_tokens
        self.max_tokens = max(alone, min(stage.pack_tokens, requests * alone))
        self._request_counts = sorted({min(count, requests) for count in request_counts})
        self._most_prompts = stage.spec.types[template.name].bound  # of one request
        self._weights = [
            {name: program.constant(x) for name, x in layer.tensors().items()}
            for layer in network.layers
        ]
        self.x = program.register(network.kernels.dtype, TOKENS, network.config.layer.hidden)
        self.token_ids = program.register(torch.int32, TOKENS)
        self.positions = program.register(torch.int32, TOKENS)
        self._pooled_rows = program.register(torch.int32, PROMPTS)
        self._first_call = len(program.instructions)

    @abstractmethod
    def pack(self, prompts: Sequence[list[int]]) -> Packed:
        """A request with no prompts gets one of a single token, as a graph cannot be empty."""

    def opening_sums(self) -> Tensor:
        """For mean pooling: running sums of the final states of the tokens computed at load."""
        return torch.zeros(1, self._network.config.layer.hidden)

    def feed(self, batch: list[Packed], shape: BatchShape) -> Feed:
        starts = np.cumsum([0, *(len(p.token_ids) for p in batch)])
        rows = [p.pooled_rows + start for p, start in zip(batch, starts, strict=False)]
        return {
            self.token_ids: extended(np.concatenate([p.token_ids for p in batch]), shape.tokens),
            self.positions: extended(np.concatenate([p.positions for p in batch]), shape.tokens),
            self._pooled_rows: extended(np.concatenate(rows), shape.prompts),
        }

    def end_span(self) -> None:
        """The pass, with the calls that its node has added since, becomes one CUDA graph."""
        shapes = set()
        for requests in self._request_counts:
            tokens = 0
            while tokens < min(_MOST_PADDED_TOKENS, self.max_tokens, requests * self._bound):
                shapes.add(shape := self._padded(BatchShape(tokens + 1, requests, 0)))
                tokens = shape.tokens
        sizes = [self._sizes(shape) for shape in sorted(shapes, reverse=True)]
        self._program.end_span(self._first_call, sizes)

    def scratch_bytes(self, tokens: int) -> int:
        """A bound on a layer's live tensors, counting 4 bytes an element."""
        k, c = self._network.kernels, self._network.config.layer
        size = tokens * max(x.token_floats for x in self._network.config.layers)
        if not k.own_attention:  # the reference gathers a request's keys and values
            size += tokens * (5 * c.q_width + 4 * c.heads * QUERY_SLICE)
        return 4 * size

    def shape(self, batch: list[Packed], padded: bool) -> BatchShape:
        tokens, prompts = sum(len(p.token_ids) for p in batch), sum(len(p.lengths) for p in batch)
        exact = BatchShape(tokens, len(batch), prompts)
        return self._padded(exact) if padded else exact

    def _sizes(self, shape: BatchShape) -> dict[Size, int]:
        return {
            TOKENS: shape.tokens,
            REQUESTS: shape.requests,
            PROMPTS: shape.prompts,
            ENTRIES: self._most_prompts,
        }

    def _check_total(self, tokens: int) -> None:
        """The template checks too, but a node may share less than the template counted on."""
        if tokens > self._bound:
            problem = f"its prompts come to {tokens} tokens; the bound is {self._bound}"
            raise InvalidRequest(self._node, f"{problem} (max_total_tokens)")

    def _padded(self, exact: BatchShape) -> BatchShape:
        """Beyond the largest graph only requests are added, for the sake of a search's steps."""
        requests = next(count for count in self._request_counts if count >= exact.requests)
        if exact.tokens > _MOST_PADDED_TOKENS:
            return BatchShape(exact.tokens, requests, exact.prompts + requests - exact.requests)
        tokens = min(round_up(max(exact.tokens, _LEAST_PADDED_TOKENS, requests)), self.max_tokens)
        return BatchShape(tokens, requests, min(requests * self._most_prompts, tokens))
