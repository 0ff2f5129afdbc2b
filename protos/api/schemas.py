"""The checks of a JSON schema that need no compiler.

They run on the router's event loop, so each limit is checked before the work that it bounds.
"""

import json
from array import array
from collections.abc import Mapping
from itertools import accumulate, chain
from typing import Any, NoReturn

from volery.protos.api.errors import InvalidRequest, first_line

ANY_OBJECT = '{"type": "object"}'
MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_SCHEMA_DEPTH = 64

_TOO_LONG = f"must be JSON of up to {MAX_SCHEMA_CHARACTERS:,} characters"
_TOO_DEEP = f"is nested more than {MAX_SCHEMA_DEPTH} deep"
_BRACKET_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1, as signed bytes
_NO_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


def check_schema(name: str, text: object) -> None:
    if not isinstance(text, str) or len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(name, _TOO_LONG)
    try:
        too_deep = _depth(text.encode()) > MAX_SCHEMA_DEPTH
        schema = None if too_deep else json.loads(text, parse_constant=_refuse_constant)
    except ValueError as error:
        raise InvalidRequest(name, f"is not valid JSON: {first_line(error)}") from None
    if not isinstance(schema, dict):
        raise InvalidRequest(name, _TOO_DEEP if too_deep else "must be a JSON object")


def schema_text(name: str, schema: Mapping[str, Any]) -> str:
    """The schema as JSON that `check_schema` passes. Raises InvalidRequest."""
    _check_size(name, schema)
    try:
        text = json.dumps(schema, allow_nan=False, default=_as_dict)
    except (TypeError, ValueError) as error:
        raise InvalidRequest(name, f"is not valid JSON: {first_line(error)}") from None
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(name, _TOO_LONG)
    return text


def _depth(text: bytes) -> int:
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    steps = array("b", outside_strings.translate(_BRACKET_STEPS, _NO_BRACKETS))
    return max(accumulate(steps), default=0)


def _check_size(name: str, schema: Mapping[str, Any]) -> None:
    """Counts the fewest characters that each level takes, and only then looks inside it."""
    level: list[Any] = [schema]
    characters = 0
    for _ in range(MAX_SCHEMA_DEPTH):
        characters += 3 * sum(map(len, level))  # an entry, and its comma and space or its brackets
        if characters > MAX_SCHEMA_CHARACTERS:
            raise InvalidRequest(name, _TOO_LONG)
        parts = [x if isinstance(x, list | tuple) else (*x, *x.values()) for x in level]
        level = []
        for value in chain.from_iterable(parts):
            if isinstance(value, str):
                characters += len(value)
            elif isinstance(value, int):
                characters += value.bit_length() // 4
            elif isinstance(value, (list, tuple, dict, Mapping)):
                level.append(value)
        if characters > MAX_SCHEMA_CHARACTERS:
            raise InvalidRequest(name, _TOO_LONG)
        if not level:
            return
    raise InvalidRequest(name, _TOO_DEEP)


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _refuse_constant(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}")
