"""A conversation, and how a model's chat template turns it into text."""

import inspect
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from volery.common.text.formats import BARE_CALL, END_THINK, TAGGED_CALLS, THINK, CallFormat
from volery.common.text.markers import chat_template_text
from volery.protos.api.errors import InvalidRequest, first_line
from volery.protos.api.request import ReplyForm

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_MESSAGES = 16_384
MAX_DEPTH = 80  # of what a template is given; it leaves room for the deepest schema
MAX_TEMPLATE_VALUES = 512 << 10

ReasoningSetting = Literal["auto", "think", "none"]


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
        self, tokenizer: "PreTrainedTokenizerFast", reasoning: ReasoningSetting = "auto"
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source = chat_template_text(tokenizer)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved |= {*tokenizer.special_tokens_map, "self", "messages", "conversations"}
        guess = THINK in source or END_THINK in source
        self._reasons = guess if reasoning == "auto" else reasoning == "think"

    @property
    def call_format(self) -> CallFormat | None:
        """How the model calls a tool, if its template has tools in a form that is known."""
        if "tools" not in self._source or "<function=" in self._source:
            return None
        if TAGGED_CALLS.opening in self._source:
            return TAGGED_CALLS
        return BARE_CALL if '"parameters"' in self._source else None

    def sample(self) -> str:
        """What it writes of its own. Some templates put their markers together from parts."""
        text = END_THINK if self._reasons else ""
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
        if self.call_format == BARE_CALL:
            messages = _one_call_in_a_turn(messages)
        try:  # transformers renders in Jinja's sandbox
            text = self._tokenizer.apply_chat_template(
                messages,
                list(chat.tools) or None,  # type: ignore[arg-type]
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.variables,
            )
        except Exception as error:  # a template fails in any way on values that it does not expect
            problem = f"the model's template refused it: {first_line(error)}"
            raise InvalidRequest("messages", problem) from error
        return str(text)

    def reply_form(self, chat: Chat, prompt_tail: Callable[[], str]) -> ReplyForm:
        """The chat's, with how far the reply has come where the prompt ends."""
        answer = chat.prefill
        if not self._reasons:
            return chat.form._replace(prefill=answer)
        if END_THINK in answer:
            return chat.form._replace(prefill=answer.partition(END_THINK)[2].lstrip("\n"))
        if answer.lstrip().startswith(THINK):
            return chat.form._replace(reasoning="begun")
        if answer.strip():
            return chat.form._replace(prefill=answer)
        if (tail := prompt_tail().rstrip()).endswith(END_THINK):
            return chat.form
        return chat.form._replace(reasoning="begun" if tail.endswith(THINK) else "allowed")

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


def _one_call_in_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama 3 makes several calls at once, but its template takes one to a turn. Each call is
    followed by its result."""
    turns: list[list[dict[str, Any]]] = []
    unanswered: dict[str, list[dict[str, Any]]] = {}  # by the call's id
    for message in messages:
        if len(calls := message.get("tool_calls", ())) > 1:
            turns += (parts := [[message | {"tool_calls": [call]}] for call in calls])
            unanswered = {call["id"]: part for call, part in zip(calls, parts, strict=True)}
        elif message["role"] == "tool" and message.get("tool_call_id") in unanswered:
            unanswered.pop(message["tool_call_id"]).append(message)
        else:
            turns.append([message])
            unanswered = unanswered if message["role"] == "tool" else {}
    return [message for turn in turns for message in turn]
