"""Phi-4-mini's calls: <|tool_call|>[{"name": ..., "arguments": ...}]<|/tool_call|>."""

from collections.abc import Sequence

from volery.common.text.formats.lists import CallList, ListParser
from volery.common.text.formats.parser import Json, as_json


class _Parser(ListParser):
    opening, closing = "<|tool_call|>", "<|/tool_call|>"


class Phi(CallList):
    name, markers, parser = "phi", (_Parser.opening, _Parser.closing), _Parser

    def recognises(self, template: str) -> bool:
        return "<|/tool|>" in template

    def history(self, messages: list[Json], tools: Sequence[object], template: str) -> list[Json]:
        """Its template reads the tools from the system message, as text."""
        if tools:
            if messages[0]["role"] != "system":
                messages = [{"role": "system", "content": ""}, *messages]
            messages[0]["tools"] = as_json(tools)
        return super().history(messages, tools, template)


PHI = Phi()
