"""What the settings of the engine, the router and the cluster are built from."""

import argparse
import typing
from dataclasses import dataclass, field, fields
from typing import TypeAlias, TypeVar

from volery.protos.api.errors import SetupError

T = TypeVar("T")


def setting(default: T, help: str) -> T:
    """A dataclass field with the text that `volery serve --help` shows."""
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks that each Literal field has one of its values. A subclass adds its ranges."""

    def __post_init__(self) -> None:
        for each in fields(self):
            kind, value = each.type, getattr(self, each.name)
            if value is not None and typing.get_args(kind)[1:] == (type(None),):
                kind = typing.get_args(kind)[0]
            if typing.get_origin(kind) is typing.Literal:
                values = typing.get_args(kind)
                self._require(each.name, value in values, f"one of {', '.join(values)}")

    def _at_least(self, **lowest: int) -> None:
        for name, low in lowest.items():
            value = getattr(self, name)
            self._require(name, value is None or value >= low, f"at least {low}")

    def _fraction(self, name: str) -> None:
        value = getattr(self, name)
        self._require(name, value is None or 0 < value <= 1, "above 0 and at most 1")

    def _require(self, name: str, holds: bool, rule: str) -> None:
        if not holds:
            raise SetupError(f"{name} must be {rule}, not {getattr(self, name)!r}")


Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
