"""Decides what becomes of a key that a body does not know.

Clients and gateways add keys of their own at every depth, and nearly all are harmless, so a key
passes unless it would change the answer on another server, or looks like a misspelling.
"""

import re
from collections.abc import Mapping
from functools import cache

from rapidfuzz import process
from rapidfuzz.distance import OSA

# Parameters that are not supported, each with the values at which it changes nothing.
Unsupported = Mapping[str, tuple[object, ...]]

_LONGEST_NAME = 64
_REAL_WORDS = {"mode", "speed", "step", "test", "users"}  # near a known key, and meant as they are


def never(names: str) -> Unsupported:
    """Parameters that change the answer at any value but an empty one."""
    return dict.fromkeys(names.split(), ("", [], {}))


def objection(key: str, value: object, known: frozenset[str], unsupported: Unsupported) -> str:
    """Why the unknown key cannot pass, or nothing if it can."""
    if key in unsupported:
        return "" if value in unsupported[key] else "is not supported"
    if len(key) > _LONGEST_NAME or key in _REAL_WORDS:
        return ""
    meant = _near_miss(key, known)
    return meant and f"is not known; did you mean {meant}?"


def _near_miss(key: str, known: frozenset[str]) -> str:
    """Case and separators are free. A name of 4 letters may have one slip, and of 10 two."""
    near = process.extract(_letters(key), _spellings(known), scorer=OSA.distance, score_cutoff=2)
    allowed = (name for _, slips, name in near if slips <= (len(name) >= 4) + (len(name) >= 10))
    return next(allowed, "")


@cache
def _spellings(known: frozenset[str]) -> dict[str, str]:
    return {name: _letters(name) for name in sorted(known)}


def _letters(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower())
