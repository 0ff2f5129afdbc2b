"""A conversation, and how a model's chat template turns it into text."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from volery.common.text.formats import TEXT_MARKERS, choose_formats
from volery.common.text.formats.parts.base import EFFORTS
from volery.common.text.formats.parts.declarations import spelt_out
from volery.common.text.formats.parts.history import late_instructions_as_users, results_in_order
from volery.common.text.markers import chat_template_text
from volery.protos.api.errors import InvalidRequest, first_line
from volery.protos.api.request import ReplyForm

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 16_384
MAX_DEPTH = 80  # of what a template is given; it leaves room for the deepest schema
MAX_TEMPLATE_VALUES = 512 << 10


@dataclass
class Chat:
    """Messages and tools are as a chat template takes them. Making one walks all of it, and raises
    InvalidRequest if it is too deep or has too many values."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    form: ReplyForm = field(default_factory=ReplyForm)

    def __post_init__(self) -> None:
        self._size = _measure([self.messages, self.tools, self.variables])

    def __len__(self) -> int:
        """Its characters, and one for each value."""
        return self._size

    @property
    def prefill(self) -> str:
        """The part of the reply that the caller has written."""
        last = self.messages[-1] if self.continue_final_message and self.messages else {}
        return last["content"] if last.get("role") == "assistant" else ""


def check_messages(messages: Sized) -> None:
    if len(messages) > MAX_MESSAGES:
        raise InvalidRequest("messages", f"there are {len(messages)}; the limit is {MAX_MESSAGES}")


class ChatTemplate:
    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        reasoning: str = "auto",
        tool_format: str = "auto",
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source = chat_template_text(tokenizer)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {*tokenizer.special_tokens_map, "self", "messages", "conversations"}
        self.call_format, self._reasoning = choose_formats(source, tool_format, reasoning)
        # The markers that stay markers in the content of an earlier reply.
        self.content_markers = {*TEXT_MARKERS}
        if self._reasoning and self._reasoning.in_content:
            self.content_markers.update(self._reasoning.markers)
        self._takes_late_instructions = True  # for the trial
        self._takes_late_instructions = self._writes_late_instructions()

    def effort_variables(self, effort: str) -> dict[str, Any]:
        """How it is asked for so much reasoning, as nearly as it can be."""
        if effort not in EFFORTS:
            raise InvalidRequest("reasoning_effort", f"must be one of {', '.join(EFFORTS)}")
        variables: dict[str, Any] = {}
        if "enable_thinking" in self._source:
            variables["enable_thinking"] = effort != "none"
        if "reasoning_effort" in self._source:
            known, rank = self._reasoning.efforts if self._reasoning else EFFORTS, EFFORTS.index
            variables["reasoning_effort"] = min(known, key=lambda x: abs(rank(x) - rank(effort)))
        return variables

    def sample(self) -> str:
        """What it writes of its own. Some templates put their markers together from parts."""
        formats = filter(None, [self.call_format, self._reasoning])
        text = "".join(marker for x in formats for marker in x.markers + x.stops)
        for roles in (["user", "assistant", "user"], ["system", "user"]):
            with suppress(InvalidRequest):
                text += self.render(Chat([{"role": role, "content": ""} for role in roles]))
        return text

    def render(self, chat: Chat) -> str:
        if not self._source:
            raise InvalidRequest("messages", "the model has no chat template; send a prompt")
        if not chat.messages:
            raise InvalidRequest("messages", "there are none; at least 1 is needed")
        if reserved := self._reserved & chat.variables.keys():
            raise InvalidRequest("chat_template_kwargs", f"cannot set {min(reserved)}")
        messages = [self._with_known_role(i, x) for i, x in enumerate(chat.messages)]
        if not self._takes_late_instructions:
            messages = late_instructions_as_users(messages)
        tools = [dict(tool) for tool in chat.tools]
        if self.call_format:
            if not self.call_format.reads_refs:
                tools = list(map(spelt_out, tools))
            messages = self.call_format.history(results_in_order(messages), tools, self._source)
        try:  # transformers renders in Jinja's sandbox
            text = self._tokenizer.apply_chat_template(
                messages,
                tools or None,  # type: ignore[arg-type]
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # a template fails in any way on values that it does not expect
            problem = f"the model's template refused it: {first_line(error)}"
            raise InvalidRequest("messages", problem) from error
        return str(text)

    def reply_form(self, chat: Chat, prompt_tail: str) -> ReplyForm:
        """The chat's, with how far the reply has come where the prompt ends."""
        form, calls = chat.form._replace(prefill=chat.prefill), self.call_format
        if self._reasoning:
            progress, answer = self._reasoning.progress(chat.prefill, prompt_tail)
            name = self._reasoning.name
            form = form._replace(reasoning=progress, prefill=answer, reasoning_format=name)
        if not (chat.continue_final_message and chat.tools and calls) or calls.takes_prefill:
            return form
        if form.tools or any(marker in form.prefill for marker in calls.markers):
            problem = f"in the {calls.name} format, it cannot start a call, nor precede a held one"
            raise InvalidRequest("continue_final_message", problem)
        return form

    def _writes_late_instructions(self) -> bool:
        """Many templates refuse a system message after the start, and some drop it."""
        turns = [("user", "a"), ("assistant", "b"), ("system", late := "(late)"), ("user", "c")]
        with suppress(InvalidRequest):
            return late in self.render(Chat([{"role": role, "content": x} for role, x in turns]))
        return False

    def _with_known_role(self, number: int, message: Mapping[str, Any]) -> dict[str, Any]:
        if (role := message["role"]) not in ROLES:
            raise InvalidRequest(f"messages[{number}].role", f"must be one of {', '.join(ROLES)}")
        if role == "developer" and "developer" not in self._source:
            role = "system"  # its older name
        return {**message, "role": role}


def map_text(value: Any, change: Callable[[str], str]) -> Any:
    """A copy in which every string, keys included, is changed."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(key): map_text(x, change) for key, x in value.items()}
    return [map_text(x, change) for x in value] if isinstance(value, list | tuple) else value


def _measure(level: list[Any]) -> int:
    characters = values = 0
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, dict | list | tuple):
                if (values := values + len(value)) > MAX_TEMPLATE_VALUES:
                    given = "with tools and chat_template_kwargs, they have"
                    raise InvalidRequest("messages", f"{given} over {MAX_TEMPLATE_VALUES:,} values")
                below += [*value, *value.values()] if isinstance(value, dict) else value
        if not (level := below):
            return characters + values
    raise InvalidRequest("messages", f"something is nested more than {MAX_DEPTH} deep")
