"""Translates a pipeline's inputs and outputs to and from gRPC's `Value`."""

import reprlib
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

from volery.protos import volery_pb2 as pb


def value_to_proto(value: Any) -> pb.Value:
    """Takes arrays and tensors too. Raises TypeError or ValueError for what has no such form."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return pb.Value(text=value)
    if isinstance(value, Real):
        return pb.Value(number=float(value))
    if not isinstance(value, Iterable) or isinstance(value, bytes | Mapping):
        raise TypeError(f"{reprlib.repr(value)} is not text, a number or a list")
    entries = list(value)
    kinds = set(map(type, entries))
    if kinds == {str}:
        return pb.Value(texts=pb.Texts(values=entries))
    if bool not in kinds and all(issubclass(kind, Integral) for kind in kinds):
        return pb.Value(integers=pb.Integers(values=entries))
    if bool not in kinds and all(issubclass(kind, Real) for kind in kinds):
        return pb.Value(numbers=pb.Numbers(values=entries))
    return pb.Value(list=pb.Values(values=map(value_to_proto, entries)))


def value_from_proto(value: pb.Value) -> Any:
    """None if it is not set."""
    match kind := value.WhichOneof("kind"):
        case None:
            return None
        case "text" | "number":
            return getattr(value, kind)
        case "list":
            return list(map(value_from_proto, value.list.values))
    return list(getattr(value, kind).values)
