"""Granite 3's calls: <|tool_call|>[{"name": ..., "arguments": ...}]."""

from volery.common.text.formats.lists import CallList


class Granite(CallList):
    name, opening = "granite", "<|tool_call|>"
    markers = (opening,)


GRANITE = Granite()
