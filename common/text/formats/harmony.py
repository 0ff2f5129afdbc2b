"""gpt-oss's Harmony. A reply is several messages, each on a channel, and a call has a recipient.

<|channel|>analysis<|message|>reasoning<|end|><|start|>assistant, and then one of
    <|channel|>final<|message|>content<|return|>
    <|channel|>commentary to=functions.name <|constrain|>json<|message|>{...}<|call|>

The worker parts the channels. It hands a call on as <|call|>name<|message|>{...}, which no content
can spell, as <|call|> ends a message.
"""

import re
from collections.abc import Sequence

from volery.common.text.formats.parts.base import CallFormat, ReasoningFormat, Splitter
from volery.common.text.formats.parts.history import (
    one_call_in_a_turn,
    one_system_message,
    text_into_reasoning,
)
from volery.common.text.formats.parts.parser import CallParser, Json
from volery.common.text.formats.parts.reader import Reader, Reading
from volery.common.text.formats.parts.rules import Rules, literal
from volery.protos.api.request import Reasoning, ReplyForm

_START, _CHANNEL, _CONSTRAIN, _MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_END, _CALL, _RETURN = "<|end|>", "<|call|>", "<|return|>"
_HEAD = re.compile(rf"([^<]*){re.escape(_MESSAGE)}\s*(?=\S)")


class Channels(ReasoningFormat):
    name, turn_opening, stops = "harmony", _START, (_CALL, _RETURN)
    markers = _START, _CHANNEL, _CONSTRAIN, _MESSAGE, _END, _CALL, _RETURN
    in_content, efforts = False, ("low", "medium", "high")

    def recognises(self, template: str) -> bool:
        return _CHANNEL in template and _MESSAGE in template

    def progress(self, prefill: str, prompt_tail: str) -> tuple[Reasoning, str]:
        """The template puts a prefill on the final channel."""
        return "none" if prefill or prompt_tail.endswith(_MESSAGE) else "allowed", prefill

    def splitter(self, form: ReplyForm) -> Splitter:
        return _Splitter(finds_calls=form.tool_format == self.name)

    def grammar(self, rules: Rules, form: ReplyForm, answer: str, calls: str) -> str:
        if form.reasoning == "none":
            return answer
        final = f"{_final(rules)} {answer}" if answer else ""
        return f"({_aside(rules, 'analysis')})? ({' | '.join(filter(None, [final, calls]))})"


class _Parser(CallParser):
    opening = _CALL

    def _call(self) -> Reading[None]:
        head = yield from self._reader.match(_HEAD)
        if head and head[1] in self._tools and (yield from self._reader.peek()) == "{":
            self._begin(head[1])
            self._end((yield from self._reader.brackets(self._add)))


class Calls(CallFormat):
    name, channels, parser = "harmony", Channels(), _Parser
    reads_refs = False

    def recognises(self, template: str) -> bool:
        return self.channels.recognises(template)

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """The template takes one message of instructions, and one text and one call in a turn."""
        text_into_reasoning(messages)
        for message in messages:
            if "reasoning_content" in message:
                message["thinking"] = message["reasoning_content"]
        return one_call_in_a_turn(one_system_message(messages))

    def grammar(self, rules: Rules, form: ReplyForm, guard: str | None) -> str:
        channel, calls = f'{rules.marker(_CHANNEL)} "commentary"', []
        for name, schema in form.tools:
            to, arguments = literal(f" to=functions.{name}"), rules.json(rules.schema(schema))
            calls.append(f"({to} {channel} | {channel} {to}) {_json_body(rules)} {arguments}")
        call = rules.rule(" | ".join(calls))
        if guard is None:
            return call
        text = f"{_final(rules)} {rules.text_without(_END)}"
        return f"({_aside(rules, 'commentary')})? ({call} | {text})"


class _Splitter:
    def __init__(self, finds_calls: bool) -> None:
        self._finds_calls, self._reader = finds_calls, Reader()
        self._parts: dict[str, list[str]] = {"reasoning": [], "text": []}
        self._steps = self._messages()

    def push(self, text: str, last: bool) -> tuple[str, str]:
        self._reader.feed(text, last)
        next(self._steps, None)
        reasoning, text = map("".join, self._parts.values())
        for parts in self._parts.values():
            parts.clear()
        return reasoning, text

    def _messages(self) -> Reading[None]:
        begun: set[str] = set()
        parts: list[str] = []
        while (yield from self._reader.until(parts.append, _MESSAGE)):
            header, parts = "".join(parts), []
            kind = "reasoning" if f"{_CHANNEL}analysis" in header else "text"
            if self._finds_calls and (call := re.search(r"to=functions\.([^\s<]+)", header)):
                kind = "text"
                self._parts[kind].append(f"{_CALL}{call[1]}{_MESSAGE}")
            elif kind in begun:
                self._parts[kind].append("\n")
            begun.add(kind)
            yield from self._reader.until(self._parts[kind].append, _END, _START, _CALL, _RETURN)
        if not begun and not re.search(r"<\||^ to\b", rest := "".join(parts)):
            self._parts["text"].append(rest)  # the model wrote no header at all


def _aside(rules: Rules, channel: str) -> str:
    """A message that another follows."""
    body = f"{rules.marker(_MESSAGE)} {rules.text_through(_END)}"
    return f'{rules.marker(_CHANNEL)} "{channel}" {body} {rules.marker(_START)} "assistant"'


def _final(rules: Rules) -> str:
    return f'{rules.marker(_CHANNEL)} "final" {_json_body(rules)}'


def _json_body(rules: Rules) -> str:
    return f'(" "? {rules.marker(_CONSTRAIN)}? "json")? {rules.marker(_MESSAGE)}'


HARMONY_CALLS, HARMONY_CHANNELS = Calls(), Calls.channels
