"""Turns a body's messages and tools into what a chat template takes."""

import re

import orjson

from volery.common.text.chats import Chat, ChatTemplate
from volery.common.text.formats.parts.base import CallFormat
from volery.protos.api.errors import InvalidRequest
from volery.protos.api.request import ReplyForm
from volery.protos.api.schemas import ANY_OBJECT, schema_text
from volery.router.api.http.errors import Json
from volery.router.api.http.generation.messages import Conversation, Function, Message, NamedTool
from volery.router.limits.sizes import NodeCount


def chat_of(body: Conversation, template: ChatTemplate, constrained: bool = False) -> Chat:
    """`constrained` says that a reply which is no call has a grammar of its own."""
    call_format, variables = template.call_format, body.chat_template_kwargs
    if body.reasoning_effort:
        variables = template.effort_variables(body.reasoning_effort) | variables
    if body.tools and body.tool_choice != "none" and not call_format:
        raise InvalidRequest("tools", "the model's chat template has no known form of tool calls")
    opens, nodes = body.add_generation_prompt, NodeCount()
    return Chat(
        [_message(message, nodes) for message in body.messages],
        [{"type": "function", "function": _function(tool.function)} for tool in body.tools],
        variables,
        not body.continue_final_message if opens is None else opens,
        body.continue_final_message,
        _form(body, call_format, constrained),
    )


def _form(body: Conversation, call_format: CallFormat | None, constrained: bool) -> ReplyForm:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools) or not all(
        re.fullmatch(r"[\w.-]{1,128}", x, re.A) for x in functions
    ):
        raise InvalidRequest(
            "tools", "each needs its own name, of 1 to 128 letters, digits and _ . -"
        )
    choice, many = body.tool_choice, body.parallel_tool_calls
    if isinstance(choice, NamedTool):
        functions, many = {k: x for k, x in functions.items() if k == choice.function.name}, False
    must_call = choice not in ("auto", "none")
    if must_call and not functions:
        raise InvalidRequest("tool_choice", "asks for a function that is not among the tools")
    if must_call and constrained:
        raise InvalidRequest("tool_choice", "forces a call, so structured output cannot apply")
    held = must_call or constrained or not many or any(x.strict for x in functions.values())
    if choice == "none" or not (functions and call_format):
        return ReplyForm()
    if not held:
        return ReplyForm(tool_format=call_format.name)
    tools = []
    for name, function in functions.items():
        if function.parameters.get("type", "object") != "object":
            raise InvalidRequest("tools", f"the parameters of {name} must have the type object")
        schema = schema_text("tools", {"type": "object"} | function.parameters)
        tools.append((name, schema if must_call or function.strict else ANY_OBJECT))
    return ReplyForm("none", tools, call_format.name, must_call, many)


def _function(function: Function) -> Json:
    """Templates read all of these without asking whether they are there."""
    given, usual = function.parameters, {"type": "object", "properties": {}}
    if "parameters" not in function.model_fields_set:
        given = {}
    parameters = given if "properties" in given else usual | given
    return {"name": function.name, "description": function.description, "parameters": parameters}


def _message(message: Message, nodes: NodeCount) -> Json:
    """A template tests for keys, so those that were not given stay out."""
    content = message.content
    fields: Json = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_calls": [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.function.name,
                    "arguments": _parsed(call.function.arguments, nodes),
                },
            }
            for call in message.tool_calls
        ],
    }
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    return {"role": message.role, "content": text} | {k: x for k, x in fields.items() if x}


def _parsed(arguments: str, nodes: NodeCount) -> object:
    """Templates write them as JSON themselves. A call that was cut short stays as it is."""
    try:
        return nodes.loads(arguments.encode() or b"{}")
    except orjson.JSONDecodeError:
        return arguments
