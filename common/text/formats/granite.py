"""Granite 3's calls: <|tool_call|>[{"name": ..., "arguments": ...}]."""

from volery.common.text.formats.parts.lists import CallList, ListParser


class _Parser(ListParser):
    opening = "<|tool_call|>"


class Granite(CallList):
    name, markers, parser = "granite", (_Parser.opening,), _Parser


GRANITE = Granite()
