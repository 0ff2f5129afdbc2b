"""The checks of a JSON schema that need no compiler. Internal."""

import json

from volery.protos.errors import InvalidRequest

ANY_OBJECT = '{"type": "object"}'
MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_SCHEMA_DEPTH = 64


def check_schema(name: str, text: object) -> None:
    if not isinstance(text, str) or len(text) > MAX_SCHEMA_CHARACTERS:
        raise InvalidRequest(name, f"must be JSON of up to {MAX_SCHEMA_CHARACTERS:,} characters")
    too_deep = InvalidRequest(name, f"is nested more than {MAX_SCHEMA_DEPTH} deep")
    try:
        level = [json.loads(text)]
    except ValueError as error:
        raise InvalidRequest(name, f"is not valid JSON: {error}") from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(level[0], dict):
        raise InvalidRequest(name, "must be a JSON object")
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (x for each in level for x in (each.values() if type(each) is dict else each))
        if not (level := [x for x in inner if type(x) in (dict, list)]):
            return
    raise too_deep
