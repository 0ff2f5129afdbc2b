"""Rewrites a tool for templates that declare it in a syntax of their own.

They read neither `$ref` nor `anyOf`, which is how Pydantic writes every nested model, enum and
optional field. The model would be shown no type for those.
"""

from typing import Any

from volery.common.text.formats.parts.parser import Json, as_json
from volery.common.text.formats.parts.schemas import UNREADABLE, target

_MOST_GROWTH = 8  # a definition is copied to each place that refers to it


def spelt_out(tool: Json) -> Json:
    """A tool that cannot be read, or would grow too much, stays as it is."""
    room = 0  # characters that copies of definitions may still add

    def spell(node: Any, inside: frozenset[str]) -> Any:
        nonlocal room
        if not isinstance(node, dict):
            return node
        node = dict(node)
        if (ref := node.pop("$ref", None)) and ref not in inside:
            definition = target(ref, root)
            if (room := room - len(as_json(definition))) < 0:
                raise ValueError("it grows too much")
            return spell(definition | node, inside | {ref})
        for key in ("anyOf", "allOf"):
            options = [x for x in node.get(key, ()) if x != {"type": "null"}]
            if len(options) == 1:
                nullable = {"nullable": True} if len(node.pop(key)) > 1 else {}
                return spell(options[0] | node | nullable, inside)
        if node.get("type") == "object":  # Gemma's template would list its keywords as properties
            properties = node.get("properties", {})
            node["properties"] = {key: spell(x, inside) for key, x in properties.items()}
        if "items" in node:
            node["items"] = spell(node["items"], inside)
        if node.keys() & {"enum", "oneOf"} and not isinstance(node.get("default", ""), str):
            node["default"] = as_json(node["default"])  # gpt-oss's template adds it to a string
        return node

    try:
        root = {"type": "object"} | tool["function"]["parameters"]
        room = _MOST_GROWTH * len(as_json(root))
        return tool | {"function": tool["function"] | {"parameters": spell(root, frozenset())}}
    except UNREADABLE:
        return tool
