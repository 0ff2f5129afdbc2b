"""The check of a pipeline request that needs no tokenizer: names, types and list lengths."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from volery.protos.api.errors import InvalidRequest, did_you_mean
from volery.protos.pipeline.schema import MAX_DIMENSIONS, Input
from volery.protos.pipeline.types import Type

_LARGEST = 1e30  # so that a weighted sum cannot overflow

Text = str | list[int]  # a text may come as its token ids


def check_inputs(
    given: Mapping[str, Any], inputs: Mapping[str, Input], types: Mapping[str, Type]
) -> dict[str, Any]:
    """Every input as plain lists, strings and numbers, defaults included."""
    for name in given:
        if name not in inputs:
            hint = did_you_mean(name, inputs) or f"; it takes {', '.join(inputs)}"
            raise InvalidRequest(name[:100], f"the pipeline has no such input{hint}")
    values = {}
    for name, spec in inputs.items():
        value = spec.default if given.get(name) is None else given[name]
        if value is None:
            raise InvalidRequest(name, "is missing")
        values[name] = check_value(name, value, types[name])
        if spec.choices and values[name] not in [*spec.choices]:
            choices = ", ".join(filter(None, spec.choices))
            raise InvalidRequest(name, f"must be one of {choices}, not {reprlib.repr(value)}")
    for name, spec in inputs.items():
        if spec.each and given.get(name) is None and len(values[name]) == 1:
            values[name] *= len(values[spec.each])  # one default for every entry
        if spec.each and (count := len(values[name])) != (wanted := len(values[spec.each])):
            raise InvalidRequest(name, f"has {count} entries, and {spec.each} has {wanted}")
    return values


def check_value(name: str, value: Any, wanted: Type) -> Any:
    check = _text if wanted.item == "text" else _vector if wanted.item == "vector" else _number
    if not wanted.axis:
        return check(name, value)
    if not _is_list(value):
        raise InvalidRequest(name, f"must be {wanted}, not {reprlib.repr(value)}")
    if len(entries := list(value)) > wanted.bound:
        raise InvalidRequest(
            name, f"has {len(entries)} entries; the bound is {wanted.bound} (max_items)"
        )
    return [check(f"{name}[{i}]", entry) for i, entry in enumerate(entries)]


def _text(name: str, value: Any) -> Text:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise InvalidRequest(name, "holds half of a surrogate pair") from None
        return value
    if _is_list(value):
        kinds = set(map(type, ids := list(value)))
        if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
            return list(map(int, ids))
    raise InvalidRequest(name, f"must be text or token ids, not {reprlib.repr(value)}")


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not -_LARGEST <= value <= _LARGEST:  # type: ignore[operator]
        raise InvalidRequest(
            name, f"must be a number from {-_LARGEST} to {_LARGEST}, not {reprlib.repr(value)}"
        )
    return float(value)


def _vector(name: str, value: Any) -> list[float]:
    if not _is_list(value) or not 0 < len(entries := list(value)) <= MAX_DIMENSIONS:
        problem = f"must be a list of 1 to {MAX_DIMENSIONS:,} numbers, not {reprlib.repr(value)}"
        raise InvalidRequest(name, problem)
    return [_number(name, entry) for entry in entries]


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
