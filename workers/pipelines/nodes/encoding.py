"""The part of a model node that runs its prompts through an encoder.

A token sees what follows it too, so prompts share nothing, and there is no KV cache.
"""

from collections.abc import Sequence
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray

from volery.protos.pipeline.schema import Pooling
from volery.workers.models.loader import Model
from volery.workers.models.network import Encoder
from volery.workers.pipelines.graphs import layers
from volery.workers.pipelines.nodes.base import Feed, Stage, extended
from volery.workers.pipelines.nodes.packing import (
    POSITIONS,
    STARTS,
    TOKENS,
    VOCABULARY,
    BatchShape,
    Packed,
    PackedPass,
)
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Size

_FREE_ROWS = {"embed_tokens_weight": {0: VOCABULARY}, "embed_positions_weight": {0: POSITIONS}}


class Encoding(PackedPass):
    def __init__(
        self,
        node: str,
        stage: Stage,
        model: Model,
        encoder: Encoder,
        template: TemplateNode,
        pooling: Pooling,
    ) -> None:
        super().__init__(node, stage, encoder, template)
        k, c, program = encoder.kernels, encoder.config, stage.program
        self._pooling, self._padding = pooling, c.vocabulary.padding_position
        self._separator = _separator(model)
        self._types = program.register(torch.int32, TOKENS)
        self._starts = program.register(torch.int32, STARTS)
        ends = {name: program.constant(x, _FREE_ROWS.get(name)) for name, x in encoder.ends.items()}
        self.ends = {name: x for name, x in ends.items() if name.startswith("norm_")}
        tables = c.rope_tables(template.max_tokens, k.device)
        ropes = {x: program.constant(x, {0: POSITIONS}) for x in dict.fromkeys(tables) if x.numel()}
        self.buffer_bytes = sum(x.nbytes for x in ropes)

        program.call(
            node,
            partial(layers.encoder_embedding, k, c.vocabulary),
            [self.x],
            tokens=self.token_ids,
            positions=self.positions,
            types=self._types,
            **{name: x for name, x in ends.items() if name not in self.ends},
        )
        for layer, weights, table in zip(encoder.layers, self._weights, tables, strict=True):
            inputs = weights | {"x": self.x, "starts": self._starts}
            if table in ropes:
                inputs |= {"rope": ropes[table], "positions": self.positions}
            if layer is encoder.layers[-1] and pooling != "mean":
                inputs["rows"] = self._pooled_rows
            program.call(node, partial(layers.encoder_layer, k, layer.spec), [self.x], **inputs)

    def pack(self, prompts: Sequence[list[int]]) -> Packed:
        prompts = list(prompts) or [[0]]
        lengths = np.array(list(map(len, prompts)))
        self._check_total(lengths.sum())
        starts = lengths.cumsum() - lengths
        ids = np.fromiter(chain.from_iterable(prompts), np.int32)

        def earlier(marked: NDArray[np.bool_]) -> NDArray[np.int64]:
            """For each token, how many of its prompt's tokens before it are marked."""
            counts = marked.cumsum() - marked
            return counts - counts[starts].repeat(lengths)

        positions = earlier(real := ids != self._padding)
        if self._padding is not None:
            positions = self._padding + np.where(real, 1 + positions, 0)
        return Packed(
            token_ids=ids,
            positions=positions,
            types=earlier(ids == self._separator).clip(max=1),
            owners=np.arange(len(prompts)).repeat(lengths),
            reused=0,
            lengths=lengths.tolist(),
            pooled_rows=starts + lengths - 1 if self._pooling == "last" else starts,
        )

    def feed(self, batch: list[Packed], shape: BatchShape) -> Feed:
        starts = np.cumsum([0, *(length for p in batch for length in p.lengths)])
        return super().feed(batch, shape) | {
            self._types: extended(np.concatenate([p.types for p in batch]), shape.tokens),
            self._starts: extended(starts, shape.prompts + 1),
        }

    def _sizes(self, shape: BatchShape) -> dict[Size, int]:
        return super()._sizes(shape) | {STARTS: shape.prompts + 1}


def _separator(model: Model) -> int | None:
    """The token after which a pair's second text has the second token type, if it has that."""
    if model.tokenizer is None or model.config.vocabulary.token_types < 2:
        return None
    if "token_type_ids" not in model.tokenizer.init_kwargs.get(
        "model_input_names", ["token_type_ids"]
    ):
        return None
    pair = model.tokenizers.marked.encode("a", "b")
    second = pair.type_ids.index(1) if 1 in pair.type_ids else 0
    return pair.ids[second - 1] if second and pair.special_tokens_mask[second - 1] else None
