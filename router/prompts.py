"""Turns text and chat messages into token ids, the same way for every interface."""

import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from volery.protos.errors import InvalidRequest, first_line
from volery.protos.replies import BARE_CALL, END_THINK, TAGGED_CALLS, THINK, CallFormat, ReplyForm
from volery.protos.sampling import ModelLimits
from volery.protos.tokenizing import TokenizerPair, encode
from volery.protos.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 16_384
MAX_DEPTH = 80  # of what a template is given; it leaves room for the deepest schema

_TAIL_TOKENS = 12  # enough to hold a marker that is spelt byte by byte


@dataclass(frozen=True)
class Chat:
    """Messages and tools are as a chat template takes them."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    form: ReplyForm = field(default_factory=ReplyForm)

    def __len__(self) -> int:
        return self._characters

    @cached_property
    def _characters(self) -> int:
        lengths: list[int] = []
        _map_text([self.messages, self.tools, self.variables], lambda x: lengths.append(len(x)))
        return sum(lengths)


def check_messages(messages: Sized) -> None:
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest("messages", f"there are {len(messages)}; the limit is {MAX_MESSAGES}")


class PromptEncoder:
    """Safe to call from several threads; tokenising lets go of the GIL."""

    def __init__(self, tokenizer: "PreTrainedTokenizerFast") -> None:
        self._tokenizer = tokenizer
        self._pair = TokenizerPair(tokenizer)
        self._vocabulary = Vocabulary.of(tokenizer, max(self._pair.marked.get_vocab().values()) + 1)
        templates = tokenizer.chat_template or ""
        self._template = "".join(templates.values()) if isinstance(templates, dict) else templates
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {*tokenizer.special_tokens_map, "self", "messages", "conversations"}

    @property
    def call_format(self) -> CallFormat | None:
        """How the model calls a tool, if its template has tools in a form that is known."""
        if "tools" not in self._template or "<function=" in self._template:
            return None
        if TAGGED_CALLS.opening in self._template:
            return TAGGED_CALLS
        return BARE_CALL if '"parameters"' in self._template else None

    def check_size(self, characters: int, limits: ModelLimits) -> None:
        """Refuse, without tokenising it, a text that even the longest tokens could not make fit."""
        if characters > limits.max_length * self._pair.longest_token:
            raise InvalidRequest(
                "prompt", f"{characters} characters cannot fit {limits.describe_length()}"
            )

    def text(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """BOS is added if the tokenizer adds one, unless the text already opens with it."""
        if not text:
            return []  # BOS alone is no prompt
        bos = self._tokenizer.bos_token
        wrap = add_special_tokens and not (bos and text.startswith(bos))
        return self._pair.marked.encode_batch_fast([text], add_special_tokens=wrap)[0].ids

    def chat(self, chat: Chat) -> list[int]:
        """The template alone writes special tokens, BOS included. A message cannot forge one."""
        # Special tokens' names cross the template in disguise, and are tokenised as text after it.
        tag, names = secrets.token_hex(8), self._pair.special_name
        text = self._render(chat, lambda x: names.sub(lambda m: f"{tag}{m[0].encode().hex()}-", x))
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

    def form(self, chat: Chat, prompt_ids: Sequence[int]) -> ReplyForm:
        """The chat's, with whether the model may still reason after this prompt."""
        if THINK not in self._template or chat.continue_final_message:
            return chat.form
        tail = self.decode(prompt_ids[-_TAIL_TOKENS:]).rstrip()
        if tail.endswith(END_THINK):
            return chat.form
        return chat.form._replace(reasoning="begun" if tail.endswith(THINK) else "allowed")

    def decode(self, token_ids: Sequence[int]) -> str:
        """With special tokens' names."""
        return self._pair.marked.decode(token_ids, skip_special_tokens=False)

    def spelling(self, token_id: int) -> bytes:
        known = token_id < len(self._vocabulary.pieces)  # a model may have spare rows
        return self._vocabulary.spelling(token_id) if known else b""

    def _render(self, chat: Chat, disguise: Callable[[str], str]) -> str:
        if not self._template:
            raise InvalidRequest("messages", "the model has no chat template; send a prompt")
        if not chat.messages:
            raise InvalidRequest("messages", "there are none; at least 1 is needed")
        if reserved := self._reserved & chat.variables.keys():
            raise InvalidRequest("chat_template_kwargs", f"cannot set {min(reserved)}")
        messages, tools, variables = _map_text(
            [chat.messages, chat.tools, chat.variables], disguise
        )
        for i, message in enumerate(messages):
            if message["role"] not in ROLES:
                raise InvalidRequest(f"messages[{i}].role", f"must be one of {', '.join(ROLES)}")
            if message["role"] == "developer" and "developer" not in self._template:
                message["role"] = "system"  # its older name
        try:  # transformers renders in Jinja's sandbox
            text = self._tokenizer.apply_chat_template(
                messages,
                tools or None,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **variables,
            )
        except Exception as error:  # a template fails in any way on values that it does not expect
            problem = f"the model's template refused it: {first_line(error)}"
            raise InvalidRequest("messages", problem) from error
        return str(text)


def _map_text(value: Any, change: Callable[[str], object], depth: int = 0) -> Any:
    """A copy in which every string, keys included, is changed."""
    if isinstance(value, str):
        return change(value)
    if depth > MAX_DEPTH:
        raise InvalidRequest("messages", f"something is nested more than {MAX_DEPTH} deep")
    if isinstance(value, Mapping):
        return {change(key): _map_text(x, change, depth + 1) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(x, change, depth + 1) for x in value]
    return value
