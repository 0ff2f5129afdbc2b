"""The bytes that each token stands for. With these, decoding is a look-up and a UTF-8 decoder."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from volery.common.text.formats import INNER_MARKERS, MARKERS
from volery.protos.api.errors import SetupError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# Byte-level vocabularies spell each byte as a visible character: itself if it is one, or else the
# next unused code point from 256 on.
_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): bytes([byte]) for byte in _VISIBLE} | {
    chr(256 + i): bytes([byte]) for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_LONGEST_GENERATION_PROMPT = 48  # tokens
_KNOWN_STEPS = {"ByteLevel", "Replace", "Metaspace", "ByteFallback", "Fuse", "Strip", "WordPiece"}


class Vocabulary:
    """`pieces[id]` is what a token adds to the text: nothing, for a special token."""

    def __init__(self, pieces: list[bytes], special: dict[int, str], spare: list[int]) -> None:
        self.pieces = pieces
        self.spare_ids = spare  # never drawn: the tokenizer lacks them, or the model bans them
        self._special = special
        self.special_ids = {name: i for i, name in special.items()}
        self.special_names = {i: name.encode() for i, name in special.items()}
        self.marker_ids = {name: i for i, name in special.items() if name in MARKERS}
        self.tokenizer_json = ""

    def spelling(self, token_id: int) -> bytes:
        """Its bytes or, for a special token, its name."""
        return self.pieces[token_id] or self._special.get(token_id, "").encode()

    @cached_property
    def ids_by_spelling(self) -> dict[bytes, tuple[int, ...]]:
        found: dict[bytes, tuple[int, ...]] = {}
        for token_id, spelling in enumerate(map(self.spelling, range(len(self.pieces)))):
            if spelling:
                found[spelling] = *found.get(spelling, ()), token_id
        return found

    def reply_start(self, prompt: Sequence[int]) -> int:
        """Where a chat's generation prompt starts: at the last special token that opens a turn."""
        for at in reversed(range(len(prompt))[-_LONGEST_GENERATION_PROMPT:]):
            if prompt[at] in self._special and self._special[prompt[at]] not in INNER_MARKERS:
                return at
        return len(prompt) - 1

    def label(self, token_id: int) -> str:
        """The token alone, for display."""
        return self.spelling(token_id).decode(errors="replace")

    @classmethod
    def without_text(cls, size: int) -> "Vocabulary":
        return cls([b""] * size, {}, [])

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerFast", size: int) -> "Vocabulary":
        """`size` is the model's number of rows."""
        backend = tokenizer.backend_tokenizer
        steps = _decoder_steps(backend.decoder and json.loads(backend.decoder.__getstate__()))
        added = backend.get_added_tokens_decoder()
        special = {i: token.content for i, token in added.items() if token.special}
        tokens = [backend.id_to_token(i) for i in range(size)]
        pieces = [
            b"" if token is None or i in special else _token_bytes(token, steps, i in added)
            for i, token in enumerate(tokens)
        ]
        vocabulary = cls(pieces, special, [i for i, token in enumerate(tokens) if token is None])
        vocabulary.tokenizer_json = backend.to_str()
        return vocabulary


def _decoder_steps(decoder: dict[str, Any] | None) -> list[dict[str, Any]]:
    if decoder is None:
        raise SetupError("a tokenizer with no decoder is not supported")
    if decoder["type"] == "Sequence":
        return [step for inner in decoder["decoders"] for step in _decoder_steps(inner)]
    if decoder["type"] not in _KNOWN_STEPS or "Regex" in decoder.get("pattern", ()):
        raise SetupError(f"tokenizer decoder {decoder['type']} is not supported")
    return [decoder]


def _token_bytes(token: str, steps: list[dict[str, Any]], added: bool) -> bytes:
    """Strip is left out: it trims the start of a whole text, and output continues a prompt."""
    for step in steps:
        match step["type"]:
            case "ByteLevel" if not added:
                return b"".join([_BYTE_OF.get(c) or c.encode() for c in token])
            case "ByteFallback" if re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
                return bytes.fromhex(token[3:5])
            case "Replace":
                token = token.replace(step["pattern"]["String"], step["content"])
            case "Metaspace":
                token = token.replace(step["replacement"], " ")
            case "WordPiece":
                continues = token.startswith(step["prefix"])
                token = token.removeprefix(step["prefix"]) if continues else f" {token}"
    return token.encode()
