"""Turns a catalogue's rows into the token sequences that a beam node may generate."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from volery.common.pipelines.catalogue import TOKEN_NAME, Rows
from volery.common.text.markers import encode
from volery.protos.api.errors import SetupError
from volery.protos.pipeline import schema
from volery.workers.models.loader import Model
from volery.workers.pipelines.catalogues.trie import Sequences

_CHARACTERS_AT_ONCE = 1 << 19  # bounds the memory of a large catalogue's encodings
_CHARACTERS_PER_ROW = 16  # what an encoding takes beside its text


def spell_rows(rows: Rows, node: schema.Beam, model: Model) -> Sequences:
    """Raises SetupError, with the line, for an item that the node could never generate."""
    ending = _ending(rows, node, model)
    tokens, lengths = [], []
    for part in _parts(rows, node, model):
        spelt = _spell(rows, part, node, model)
        tokens.append(np.fromiter(chain.from_iterable(x + ending for x in spelt), np.int32))
        lengths.append(np.fromiter(map(len, spelt), np.int32) + len(ending))
    flat, sizes = np.concatenate(tokens), np.concatenate(lengths)

    if (over := np.flatnonzero((sizes > node.steps) | (sizes == len(ending)))).size:
        raise rows.fault(
            over[0],
            f"the item is {sizes[over[0]]} tokens with its ending, and the bound is {node.steps} "
            f"(steps); {over.size} item(s) do not fit, the longest of {sizes.max()} tokens",
        )
    vocab_size = model.config.vocab_size
    if (outside := np.flatnonzero((flat < 0) | (flat >= vocab_size))).size:
        raise rows.fault(
            int(np.searchsorted(sizes.cumsum(), outside[0], side="right")),
            f"token id {flat[outside[0]]} is outside the vocabulary, 0 to {vocab_size - 1}",
        )
    return Sequences.of(flat, sizes)


def _parts(rows: Rows, node: schema.Beam, model: Model) -> Iterator[slice]:
    """An item that even the longest tokens could not make fit is refused before it is tokenised."""
    sizes = np.fromiter(map(len, rows.semantic_ids or rows.items), np.int64)
    if not rows.semantic_ids and sizes.max() > node.steps * model.tokenizers.longest_token:
        problem = f"the item is {sizes.max():,} characters, and the bound is {node.steps} tokens"
        raise rows.fault(int(sizes.argmax()), f"{problem} (steps)")
    parts = (sizes + _CHARACTERS_PER_ROW).cumsum() // _CHARACTERS_AT_ONCE
    starts = np.flatnonzero(np.diff(parts, prepend=-1)).tolist()
    return map(slice, starts, [*starts[1:], len(sizes)])


def _spell(rows: Rows, part: slice, node: schema.Beam, model: Model) -> list[list[int]]:
    """An item's text stays text. A semantic id may name special tokens."""
    if not rows.semantic_ids:
        return encode(model.tokenizers.plain, [node.item_start + x for x in rows.items[part]])
    start = encode(model.tokenizers.marked, [node.item_start])[0] if node.item_start else []
    spelt = []
    for row, semantic_id in enumerate(rows.semantic_ids[part], part.start):
        if isinstance(semantic_id, str):
            names = TOKEN_NAME.findall(semantic_id)
            found = list(map(model.tokenizers.marked.token_to_id, names))
            if None in found:
                unknown = names[found.index(None)]
                raise rows.fault(row, f"the model's tokenizer has no token {unknown}")
            semantic_id = [token for token in found if token is not None]
        spelt.append(start + semantic_id)
    return spelt


def _ending(rows: Rows, node: schema.Beam, model: Model) -> list[int]:
    """Without an ending, a title would always outscore a longer one that it begins."""
    if node.item_end is not None:
        return encode(model.tokenizers.marked, [node.item_end])[0] if node.item_end else []
    if rows.semantic_ids:
        return []
    if model.tokenizer is None or model.tokenizer.eos_token_id is None:
        raise SetupError("the tokenizer has no end-of-text token, so the beam node needs item_end")
    return [model.tokenizer.eos_token_id]
