"""Turns text and chat messages into token ids, the same way for every interface."""

import re
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jinja2 import TemplateError

from volery.protos.errors import InvalidRequest, first_line
from volery.protos.sampling import ModelLimits
from volery.protos.tokenizing import TokenizerPair, encode

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ROLES = ("system", "developer", "user", "assistant", "tool")


class Message(NamedTuple):
    role: str
    content: str


class PromptEncoder:
    """Safe to call from several threads; tokenising lets go of the GIL."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        self._pair = TokenizerPair(tokenizer)

    def check_size(self, characters: int, limits: ModelLimits) -> None:
        """Refuse, without tokenising it, a text that even the longest tokens could not make fit."""
        if characters > limits.max_length * self._pair.longest_token:
            raise InvalidRequest(
                "prompt", f"{characters} characters cannot fit {limits.describe_length()}"
            )

    def text(self, text: str) -> list[int]:
        """BOS is added if the tokenizer adds one, unless the text already opens with it."""
        if not text:
            return []  # BOS alone is no prompt
        bos = self._tokenizer.bos_token
        wrap = not (bos and text.startswith(bos))
        return self._pair.marked.encode_batch_fast([text], add_special_tokens=wrap)[0].ids

    def chat(self, messages: Sequence[Message]) -> list[int]:
        """The template alone writes special tokens, BOS included. A message cannot forge one."""
        # Special tokens' names cross the template in disguise, and are tokenised as text after it.
        tag, names = secrets.token_hex(8), self._pair.special_name
        disguised = [
            Message(role, names.sub(lambda m: f"{tag}{m[0].encode().hex()}-", content))
            for role, content in messages
        ]
        text = self._render(disguised)
        if tag not in text:
            return encode(self._pair.marked, [text])[0]

        def as_text(part: str) -> list[int]:
            part = re.sub(f"{tag}([0-9a-f]+)-", lambda m: bytes.fromhex(m[1]).decode(), part)
            return encode(self._pair.plain, [part])[0]

        encoding = self._pair.marked.encode_batch([text], add_special_tokens=False)[0]
        ids: list[int] = []
        done = 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._pair.special:
                ids += [*as_text(text[done:start]), token]
                done = end
        return ids + as_text(text[done:])

    def _render(self, messages: Sequence[Message]) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("chat", "the model has no chat template; send text or token ids")
        if not messages:
            raise InvalidRequest("chat", "has no messages; at least 1 is needed")
        for i, message in enumerate(messages):
            if message.role not in ROLES:
                raise InvalidRequest(
                    f"chat.messages[{i}].role", f"must be one of {', '.join(ROLES)}"
                )
        try:  # transformers renders in Jinja's sandbox
            conversation = [message._asdict() for message in messages]
            return str(
                self._tokenizer.apply_chat_template(
                    conversation, add_generation_prompt=True, tokenize=False
                )
            )
        except TemplateError as error:
            raise InvalidRequest(
                "chat", f"the model's template refused it: {first_line(error)}"
            ) from error
