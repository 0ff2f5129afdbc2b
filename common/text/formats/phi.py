"""Phi-4-mini's calls: <|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>."""

from collections.abc import Sequence

from volery.common.text.formats.parts.lists import CallList, ListParser
from volery.common.text.formats.parts.parser import Json, as_json


class _Parser(ListParser):
    opening, closing = "<|tool_call|>", "<|/tool_call|>"


class Phi(CallList):
    name, parser = "phi", _Parser
    markers = _Parser.opening, _Parser.closing, "<|tool_response|>"

    def recognises(self, template: str) -> bool:
        return "<|/tool|>" in template

    def history(self, messages: list[Json], tools: Sequence[Json], template: str) -> list[Json]:
        """Its template reads the tools from the system message, as text. It makes a marker of each
        role's name, and <|tool|> opens the list of tools."""
        for message in messages:
            if message["role"] == "tool" and "tool_calls" not in template:
                message["role"] = "tool_response"
        if tools:
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages[0]["tools"] = as_json([tool.get("function", tool) for tool in tools])
        return super().history(messages, tools, template)


PHI = Phi()
