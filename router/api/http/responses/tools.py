"""Its tools, as chat's functions.

A custom tool takes free text, and becomes a function of one string. The members of a namespace get
its name before their own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from volery.router.api.http.generation import messages as chat
from volery.router.api.http.responses.bodies import (
    AllowedTools,
    CustomTool,
    FunctionTool,
    NamedTool,
    Namespace,
    ResponsesBody,
)

_INPUT = "input"
_TAKES_TEXT = {
    "type": "object",
    "properties": {_INPUT: {"type": "string"}},
    "required": [_INPUT],
    "additionalProperties": False,
}


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: str | None = None

    @property
    def name(self) -> str:
        """That the model knows it by."""
        return function_name(self.tool.name, self.namespace)

    def function(self) -> chat.Function:
        if isinstance(self.tool, FunctionTool):
            return self.tool.model_copy(update={"name": self.name})
        about = [self.tool.description]
        if grammar := self.tool.format.definition:
            about.append(f"The input follows this {self.tool.format.syntax} grammar:\n{grammar}")
        return chat.Function(name=self.name, description="\n".join(about), parameters=_TAKES_TEXT)


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


def offered(body: ResponsesBody) -> Iterator[Offered]:
    choice = body.tool_choice
    allowed = {*map(_path, choice.tools)} if isinstance(choice, AllowedTools) else None
    for tool in body.tools:
        members, namespace = (
            (tool.tools, tool.name) if isinstance(tool, Namespace) else ([tool], None)
        )
        for member in members:
            if allowed is None or allowed & {(namespace, member.name), (namespace, None)}:
                yield Offered(member, namespace)


def _path(tool: NamedTool) -> tuple[str | None, str | None]:
    """Its namespace and its name, or no name for a whole namespace."""
    return (tool.name, None) if tool.type == "namespace" else (tool.namespace or None, tool.name)


def tool_choice(body: ResponsesBody) -> str | chat.NamedTool:
    if isinstance(choice := body.tool_choice, NamedTool):
        name = function_name(choice.name, choice.namespace)
        return chat.NamedTool(type="function", function=chat.FunctionName(name=name))
    return choice.mode if isinstance(choice, AllowedTools) else choice


def as_arguments(text: str) -> str:
    """Of a custom tool's function."""
    return orjson.dumps({_INPUT: text}).decode()


def as_input(arguments: str) -> str:
    """What the model wrote in another form is passed on as it is."""
    try:
        text = orjson.loads(arguments)[_INPUT]
    except (orjson.JSONDecodeError, KeyError, TypeError):
        return arguments
    return text if isinstance(text, str) else arguments
