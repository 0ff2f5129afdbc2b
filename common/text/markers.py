"""A model's tokenizer in two forms, so that users' text cannot forge a marker.

A *marker* is a token that gives a prompt its structure: any special token, and any other added
token that a template writes, such as Qwen's <tool_response>.
"""

import json
import re
import secrets
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from tokenizers import AddedToken, Tokenizer
from tokenizers.models import Unigram

from volery.common.text.formats.think import THINK

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

_WINDOW = 16 << 10  # characters in one search, which holds the GIL


class TokenizerPair:
    """Safe to use from several threads; the batch calls let go of the GIL."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast", template: str = "") -> None:
        """`template` is text whose added tokens are markers, as those of the chat template are."""
        self._tokenizer = tokenizer
        saved = tokenizer.backend_tokenizer.to_str()
        self.marked = copy_tokenizer(saved, plain=False)  # reads markers' names as tokens
        self.markers = self._markers_of(chat_template_text(tokenizer) + template)
        if isinstance(self.marked.model, Unigram):
            saved = _with_pieces_hidden(saved, self.markers)
        self.plain = copy_tokenizer(saved, plain=True)  # reads them as text
        names = sorted(self.markers.values(), key=len, reverse=True)
        self.plain.add_special_tokens([AddedToken(name, special=True) for name in names])
        # It then learns a secret alias for each marker, which no user can spell.
        added, tag = self.marked.get_added_tokens_decoder(), secrets.token_hex(8)
        aliases = {i: _renamed(added[i], f"[{tag}.{i}]") for i in self.markers}
        self.plain.add_tokens(list(aliases.values()))
        self._aliases = {self.markers[i]: alias.content for i, alias in aliases.items()}
        self._real_ids = {self.plain.token_to_id(alias.content): i for i, alias in aliases.items()}
        self._any_alias = re.compile(rf"\[{tag}\.(\d+)\]")
        self._names = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._longest_name = max(map(len, names), default=0)
        self.longest_token = max(map(len, self.marked.get_vocab()))

    def guarding(self, template: str) -> "TokenizerPair":
        """A pair whose markers include this template's."""
        known = self._markers_of(template).keys() <= self.markers.keys()
        return self if known else TokenizerPair(self._tokenizer, template)

    def replace_markers(self, text: str, replacement: Callable[[str], str]) -> str:
        """The text with each marker's name replaced."""
        parts: list[str] = []
        done = 0
        for start in range(0, len(text), _WINDOW):
            end = start + _WINDOW
            for match in self._names.finditer(text, max(start, done), end + self._longest_name):
                if match.start() < end:
                    parts += text[done : match.start()], replacement(match[0])
                    done = match.end()
        return "".join([*parts, text[done:]])

    def with_aliases(self, text: str) -> str:
        """For a template's own text. Users' text may be put into the result."""
        return self.replace_markers(text, self._aliases.__getitem__)

    def without_aliases(self, text: str) -> str:
        return self._any_alias.sub(lambda alias: self.markers[int(alias[1])], text)

    def encode_aliased(self, texts: list[str]) -> list[list[int]]:
        """An alias gives its marker, and a marker's name is ordinary text."""
        real = self._real_ids.get
        return [list(map(real, ids, ids)) for ids in encode(self.plain, texts)]

    def _markers_of(self, template: str) -> dict[int, str]:
        """Added words and runs of white space are vocabulary, and in a template by chance."""
        opening, closing = THINK.markers
        if closing in template:  # some templates only ever close the block
            template += opening
        return {
            i: token.content
            for i, token in self.marked.get_added_tokens_decoder().items()
            if token.special or (token.content in template and re.search(r"[^\w\s]", token.content))
        }


def chat_template_text(tokenizer: "PreTrainedTokenizerFast") -> str:
    """Of all its templates, if it has several."""
    templates = tokenizer.chat_template or ""
    return "".join(templates.values()) if isinstance(templates, dict) else templates


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """With no BOS or other token added."""
    return [x.ids for x in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def copy_tokenizer(saved: str, plain: bool) -> Tokenizer:
    """Some tokenizer files turn truncation or padding on; a prompt must get neither."""
    copy = Tokenizer.from_str(saved)
    copy.no_truncation()
    copy.no_padding()
    copy.encode_special_tokens = plain
    return copy


def _with_pieces_hidden(saved: str, ids: Collection[int]) -> str:
    """A Unigram model has its markers among its pieces, and would find them in any text."""
    values, tag = json.loads(saved), secrets.token_hex(8)
    pieces = values["model"]["vocab"]
    for token in values["added_tokens"]:
        if token["id"] in ids and token["id"] < len(pieces):
            token["content"] = pieces[token["id"]][0] = f"{tag}{token['id']}"
    return json.dumps(values)


def _renamed(token: AddedToken, name: str) -> AddedToken:
    return AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized)
