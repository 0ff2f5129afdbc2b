"""Turns text and chat messages into token ids, the same way for every interface."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tokenizers import Tokenizer

from volery.common.text.chats import Chat, ChatTemplate, map_text
from volery.common.text.formats import TEXT_MARKERS
from volery.common.text.markers import TokenizerPair, encode
from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.request import ReplyForm
from volery.protos.api.sampling import ModelLimits

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

# The tokenizer needs about a hundred bytes for each byte of text.
MAX_PROMPT_CHARACTERS = 8 << 20
MAX_TOKENIZED = 1 << 20  # tokens of a text that is only counted, cut or spelt
_UNCOUNTED_CHARACTERS = 512 << 10  # a longer text has its tokens counted in slices first
_SLICE_CHARACTERS = 64 << 10
_TOKENS_PER_CUT = 64  # far more than a cut between two slices adds

_TAIL_TOKENS = 24  # enough to hold a marker that is spelt byte by byte


def roomy(limits: ModelLimits) -> ModelLimits:
    """For a text that need not fit."""
    most = max(limits.max_length, MAX_TOKENIZED)
    return limits._replace(max_context=most, kv_tokens=most)


class PromptEncoder:
    """Safe to call from several threads; tokenising lets go of the GIL.

    Given `limits`, a text that is far too long for them is refused at little cost.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        reasoning: str = "auto",
        tool_format: str = "auto",
    ) -> None:
        self.template = ChatTemplate(tokenizer, reasoning, tool_format)
        self._bos, self.bos_id = tokenizer.bos_token, tokenizer.bos_token_id
        self._pair = pair = TokenizerPair(tokenizer, self.template.sample())
        self._vocabulary = Vocabulary.of(tokenizer, max(pair.marked.get_vocab().values()) + 1)
        self._tag = str(1 << 64 | secrets.randbits(64))  # digits, as templates change case

    def check_size(self, characters: int, limits: ModelLimits) -> None:
        """Refuse, without tokenising it, a text that even the longest tokens could not make fit."""
        if characters > limits.max_length * self._pair.longest_token:
            raise limits.overflow("prompt", f"{characters} characters cannot fit")
        if characters > MAX_PROMPT_CHARACTERS:
            raise InvalidRequest("prompt", f"is over {MAX_PROMPT_CHARACTERS:,} characters")

    def text(
        self, text: str, add_special_tokens: bool = True, limits: ModelLimits | None = None
    ) -> list[int]:
        """BOS is added if the tokenizer adds one, unless the text already opens with it."""
        if not text:
            return []  # BOS alone is no prompt
        wrap = add_special_tokens and not (self._bos and text.startswith(self._bos))
        self._check_length(text, self._pair.marked, limits)
        return self._pair.marked.encode_batch_fast([text], add_special_tokens=wrap)[0].ids

    def chat(self, chat: Chat, limits: ModelLimits | None = None) -> list[int]:
        """The template alone writes markers, BOS included. A message cannot forge one."""
        text = self.template.render(self._disguised(chat))
        if self._tag not in text:  # no message spells one
            return self.text(text, add_special_tokens=False, limits=limits)
        text = self._pair.with_aliases(text)
        text = re.sub(f"(?i){self._tag}([0-9a-f]*)-", lambda x: bytes.fromhex(x[1]).decode(), text)
        self._check_length(text, self._pair.plain, limits)
        return self._pair.encode_aliased([text])[0]

    def form(self, chat: Chat, prompt_ids: Sequence[int]) -> ReplyForm:
        return self.template.reply_form(chat, self.decode(prompt_ids[-_TAIL_TOKENS:]))

    def decode(self, token_ids: Sequence[int]) -> str:
        """With special tokens' names."""
        return self._pair.marked.decode_batch([token_ids], skip_special_tokens=False)[0]

    def spelling(self, token_id: int) -> bytes:
        known = token_id < len(self._vocabulary.pieces)  # a model may have spare rows
        return self._vocabulary.spelling(token_id) if known else b""

    def _disguised(self, chat: Chat) -> Chat:
        """Markers' names cross the template in disguise. Those that the model writes itself stay in
        its own replies, where templates look for them."""

        def disguise(name: str) -> str:
            return f"{self._tag}{name.encode().hex()}-"

        messages, tools, variables = map_text(
            [chat.messages, chat.tools, chat.variables],
            lambda text: self._pair.replace_markers(text, disguise),
        )
        for message in messages:
            if message["role"] == "assistant":
                for name in self.template.content_markers:
                    # Gemma's template cuts thoughts out. What it joins must not spell a marker.
                    kept = name if name in TEXT_MARKERS else disguise("") + name
                    message["content"] = message["content"].replace(disguise(name), kept)
        return replace(chat, messages=messages, tools=tools, variables=variables)

    def _check_length(self, text: str, tokenizer: Tokenizer, limits: ModelLimits | None) -> None:
        if limits and len(text) > _UNCOUNTED_CHARACTERS:
            self.check_size(len(text), limits)  # a template may have made it longer
            least = 0
            for at in range(0, len(text), _SLICE_CHARACTERS):
                (ids,) = encode(tokenizer, [text[at : at + _SLICE_CHARACTERS]])
                if (least := least + len(ids) - _TOKENS_PER_CUT) > limits.max_length:
                    raise limits.overflow("prompt", f"over {least} tokens cannot fit")
