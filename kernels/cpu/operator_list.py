"""Runs a decoder's layers in one call of C++, from a trace of their Python.

A small step is bound by the reading of the weights, which stands still while Python goes from one
operator to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

_aten = torch.ops.aten


class OperatorList:
    """It computes what the function does. The function's other tensors become its constants."""

    def __init__(self, function: Callable[..., Tensor], *arguments: Any) -> None:
        """`arguments` are tensors or None, in lists and named tuples. Only their nesting counts."""
        self._native = native = torch.classes.volery.OperatorList()
        result: Any = function(
            *tree_map(lambda _: _Traced(native, native.add_value(None)), arguments)
        )
        assert result.number + 1 == native.add_value(None), "it must return its last call's result"

    def __call__(self, inputs: list[Tensor | None]) -> Tensor:
        """`inputs` are the arguments' leaves, in order."""
        return self._native.run(inputs)


@dataclass(frozen=True)
class _Traced:
    """Stands for a tensor during the trace. An operator that is given one joins the list."""

    native: Any  # csrc/operator_list.h's
    number: int

    @classmethod
    def __torch_function__(cls, operator: Any, _: object, args: Any, kwargs: object = None) -> Any:
        assert not kwargs, "give an operator its arguments by position"
        native, schema = next(x.native for x in args if isinstance(x, cls)), operator._schema
        args = [*args, *(argument.default_value for argument in schema.arguments[len(args) :])]
        kinds = (argument.type for argument in schema.arguments)
        args = [
            float(x) if isinstance(kind, torch.FloatType) else x
            for x, kind in zip(args, kinds, strict=True)
        ]
        numbers = [x.number if isinstance(x, cls) else native.add_value(x) for x in args]
        return cls(native, native.add_call(schema.name, schema.overload_name, numbers))

    def __add__(self, other: object) -> Any:
        return _aten.add.Tensor(self, other)

    def __mul__(self, factor: object) -> Any:
        return (_aten.mul.Scalar if isinstance(factor, int | float) else _aten.mul.Tensor)(
            self, factor
        )

    def sigmoid(self) -> Any:
        return _aten.sigmoid.default(self)

    def flatten(self, start: int) -> Any:
        return _aten.flatten.using_ints(self, start)
