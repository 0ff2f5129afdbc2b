"""Refuses what a checkpoint asks for and Volery does not do."""

import json
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from volery.protos.api.errors import SetupError

logger = logging.getLogger(__name__)


def unsupported_options(
    file: str, values: Mapping[str, Any], neutral: Mapping[str, tuple[object, ...]]
) -> list[str]:
    """`neutral` has the options that Volery does not apply, each with the values that change
    nothing. Null and an empty list or block never do."""
    return [
        f"{file} has {key} {_brief(value)}, which is not supported"
        for key, value in values.items()
        if key in neutral and value not in (None, [], {}, *neutral[key])
    ]


def _brief(value: object) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 80 else f"{text[:80]}..."


def refuse_unless(allowed: bool, problems: Iterable[str]) -> None:
    """For what would make a model's answers differ from those that its authors get."""
    if (found := list(problems)) and not allowed:
        more = f"; and {len(found) - 4} more" * (len(found) > 4)
        raise SetupError(
            f"{'; '.join(found[:4])}{more}. --allow-unsupported serves the model regardless, "
            "and its answers may then be wrong"
        )
    for problem in found:
        logger.warning("ANSWERS MAY BE WRONG, as allow_unsupported is set: %s", problem)
