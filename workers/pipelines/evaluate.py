"""Computes an expression for whole columns at once. protos/pipeline/expression.py has checked it.

A number is float64 or boolean. A single value is a column of one entry, which numpy broadcasts.
"""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.protos.pipeline.expression import TRUTHS, Expression, name_of
from volery.workers.pipelines.catalogues.texts import Texts

Value = NDArray[Any] | Texts

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "log1p")},
    "min": np.minimum,
    "max": np.maximum,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "round": lambda x, digits: np.rint(x * 10**digits) / 10**digits,
}
_contains = np.frompyfunc(operator.contains, 2, 1)


def as_value(entries: list[Any], is_text: bool) -> Value:
    return Texts.of(entries) if is_text else np.array(entries, np.float64)


def evaluate(expression: Expression, values: Mapping[str, Value], size: int) -> NDArray[Any]:
    """`size` numbers or texts."""
    with np.errstate(all="ignore"):
        result = _Evaluator(values).value(expression.tree)
    return np.broadcast_to(result.values if isinstance(result, Texts) else result, size)


def holds(numbers: NDArray[Any]) -> NDArray[np.bool_]:
    """Zero and NaN are false."""
    return numbers if numbers.dtype == bool else np.abs(numbers) > 0


class _Evaluator:
    def __init__(self, values: Mapping[str, Value]) -> None:
        self._values = values

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return as_value([constant], isinstance(constant, str))
            case ast.Name(name) if name in TRUTHS:
                return np.array([TRUTHS[name]])
            case ast.BinOp(left, sign, right):
                return _OPERATORS[type(sign)](self._number(left), self._number(right))
            case ast.UnaryOp(ast.Not(), operand):
                return ~holds(self.value(operand))
            case ast.UnaryOp(sign, operand):
                return _OPERATORS[type(sign)](self._number(operand))
            case ast.BoolOp(sign, conditions):
                return reduce(_OPERATORS[type(sign)], (holds(self.value(x)) for x in conditions))
            case ast.IfExp(condition, then, otherwise):
                return _choose(holds(self.value(condition)), *map(self.value, (then, otherwise)))
            case ast.Compare(left, [ast.In() | ast.NotIn() as sign], [among]):
                found = np.isin(_identities(self.value(left)), self._members(among))
                return found if isinstance(sign, ast.In) else ~found
            case ast.Compare(left, signs, rest):
                operands = list(map(self.value, [left, *rest]))
                return reduce(operator.and_, map(_compare, signs, operands, operands[1:]))
            case ast.Call(ast.Name("contains"), texts):
                return _contains(*(self.value(x).values for x in texts)).astype(bool)
            case ast.Call(ast.Name(name), arguments):
                return _FUNCTIONS[name](*map(self._number, arguments))
        return self._values[name_of(node)]

    def _number(self, node: ast.expr) -> NDArray[np.float64]:
        return self.value(node).astype(np.float64, copy=False)

    def _members(self, among: ast.expr) -> NDArray[Any]:
        if isinstance(among, ast.List | ast.Tuple | ast.Set):
            return np.array([_identities(self.value(x))[0] for x in among.elts])
        return _identities(self.value(among))


def _identities(value: Value) -> NDArray[Any]:
    return value.hashes if isinstance(value, Texts) else value


def _compare(sign: ast.cmpop, left: Any, right: Any) -> NDArray[np.bool_]:
    if isinstance(sign, ast.Eq | ast.NotEq):
        left, right = _identities(left), _identities(right)
    elif isinstance(left, Texts):
        left, right = left.values, right.values
    return _OPERATORS[type(sign)](left, right)


def _choose(condition: NDArray[np.bool_], then: Any, otherwise: Any) -> Value:
    if isinstance(then, Texts):
        return Texts(*(np.where(condition, *pair) for pair in zip(then, otherwise, strict=True)))
    return np.where(condition, then, otherwise)
