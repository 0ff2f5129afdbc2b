"""Sort keys that bring rows with a common prefix together, and are far smaller than the prompts.

A key is the prompt's running checksum at lengths that grow by an eighth. Prompts that begin alike
have keys that do, so sorting them walks the prefix tree depth first. Only a branch within the last
ninth of a shared prefix, or its last 64 bytes, goes unseen.
"""

from collections.abc import Mapping
from typing import Any
from zlib import crc32

import orjson

_LEAST_STEP_BYTES = 64
_CACHE_FIELDS = "model", "cache_salt"  # rows that differ in these share nothing
_PROMPT_FIELDS = (  # of any route, in the order in which a model reads them
    *("system", "instructions", "instruction", "tools", "messages", "prompt"),
    *("query", "queries", "text_1", "input", "inputs"),
)


def prefix_key(url: str, body: Mapping[str, Any]) -> bytes:
    checksum = crc32(orjson.dumps([url, *map(body.get, _CACHE_FIELDS)]))
    prompt = orjson.dumps([body[name] for name in _PROMPT_FIELDS if name in body])
    key, start = bytearray(checksum.to_bytes(4)), 0
    while (end := start + max(start // 8, _LEAST_STEP_BYTES)) <= len(prompt):
        checksum, start = crc32(prompt[start:end], checksum), end
        key += checksum.to_bytes(4)
    return bytes(key)
