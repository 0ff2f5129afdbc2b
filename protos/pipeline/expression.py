"""The expressions of `where`, `filter` and `formula`: a few forms of Python's syntax.

They are parsed, and never run as Python. workers/pipelines/evaluate.py gives them their meaning.
"""

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Literal

from volery.protos.api.errors import did_you_mean

MAX_CHARACTERS, MAX_DEPTH = 4000, 100

Kind = Literal["text", "number"]  # a condition is the number 1 or 0

TRUTHS = {"true": 1.0, "false": 0.0}
# What each takes. They all give a number.
FUNCTIONS: dict[str, list[Kind]] = {
    **{name: ["number"] for name in ("abs", "sqrt", "exp", "log", "log1p", "sigmoid")},
    **{name: ["number", "number"] for name in ("min", "max", "round")},
    "contains": ["text", "text"],
}
_ARITHMETIC = ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.Pow
_COMPARISONS = ast.Eq, ast.NotEq, ast.Lt, ast.LtE, ast.Gt, ast.GtE


class Expression:
    """The constructor and `kind` raise ValueError."""

    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"is over {MAX_CHARACTERS:,} characters")
        try:
            self.tree = ast.parse(f"(\n{text}\n)", mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise ValueError("is not an expression such as `a == 1 and b != 'red'`") from None
        self.values: list[str] = []  # the names that stand for one number or text at a time
        self.lists: list[str] = []  # and those that follow `in`
        self._find_names(self.tree, 0)

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(self.values + self.lists))

    def kind(self, kind_of: Callable[[str], Kind]) -> Kind:
        """`kind_of` gives the kind of a name's value, or of its entries."""
        return _Checker(kind_of).kind(self.tree)

    def _find_names(self, node: ast.AST, depth: int) -> None:
        if depth > MAX_DEPTH:
            raise ValueError(f"is over {MAX_DEPTH} operations deep")
        children = list(ast.iter_child_nodes(node))
        match node:
            case ast.Name() | ast.Attribute():
                if (name := name_of(node)) not in TRUTHS:
                    self.values.append(name)
                return
            case ast.Call():
                children = list(node.args)
            case ast.Compare(left, [ast.In() | ast.NotIn()], [ast.Name() | ast.Attribute() as x]):
                self.lists.append(name_of(x))
                children = [left]
        for child in children:
            self._find_names(child, depth + 1)


parse_expression = lru_cache(maxsize=1024)(Expression)


def name_of(node: ast.expr) -> str:
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(ast.Name(name), port):
            return f"{name}.{port}"
    raise ValueError("a value's name has one dot at most, as in found.price")


class _Checker:
    def __init__(self, kind_of: Callable[[str], Kind]) -> None:
        self._kind_of = kind_of

    def kind(self, node: ast.expr) -> Kind:
        match node:
            case ast.Constant(str(text)):
                text.encode()  # an escape can spell half of a surrogate pair
                return "text"
            case ast.Constant(int(number) | float(number)) if abs(number) <= 1e30:
                pass
            case ast.Name() | ast.Attribute():
                return "number" if name_of(node) in TRUTHS else self._kind_of(name_of(node))
            case ast.BinOp(left, operator, right) if isinstance(operator, _ARITHMETIC):
                self._expect("number", left, right)
            case ast.UnaryOp(ast.Not() | ast.USub() | ast.UAdd(), operand):
                self._expect("number", operand)
            case ast.BoolOp(_, conditions):
                self._expect("number", *conditions)
            case ast.IfExp(condition, then, otherwise):
                self._expect("number", condition)
                self._expect(kind := self.kind(then), otherwise)
                return kind
            case ast.Compare(left, [ast.In() | ast.NotIn()], [among]):
                self._expect(self.kind(left), *self._members(among))
            case ast.Compare(left, signs, rest) if all(isinstance(x, _COMPARISONS) for x in signs):
                self._expect(self.kind(left), *rest)
            case ast.Call(ast.Name(name), arguments, []):
                self._call(name, arguments)
            case _:
                raise ValueError(f"`{ast.unparse(node)[:80]}` is not allowed in an expression")
        return "number"

    def _call(self, name: str, arguments: list[ast.expr]) -> None:
        if name not in FUNCTIONS:
            hint = did_you_mean(name, FUNCTIONS) or f"; there are {', '.join(FUNCTIONS)}"
            raise ValueError(f"no function is called {name[:80]}{hint}")
        if len(arguments) != len(FUNCTIONS[name]):
            raise ValueError(f"{name} takes {len(FUNCTIONS[name])} argument(s)")
        for kind, argument in zip(FUNCTIONS[name], arguments, strict=True):
            self._expect(kind, argument)

    def _members(self, among: ast.expr) -> list[ast.expr]:
        if isinstance(among, ast.Name | ast.Attribute):
            return [among]
        if isinstance(among, ast.List | ast.Tuple | ast.Set) and all(
            isinstance(x.operand if isinstance(x, ast.UnaryOp) else x, ast.Constant)
            for x in among.elts
        ):
            return among.elts
        raise ValueError("`in` must be followed by a list's name, or by constants, as in [1, 2]")

    def _expect(self, kind: Kind, *nodes: ast.expr) -> None:
        for node in nodes:
            if (found := self.kind(node)) != kind:
                shown = ast.unparse(node)[:80]
                raise ValueError(f"`{shown}` is {_NOUNS[found]}, where {_NOUNS[kind]} should be")


_NOUNS = {"text": "text", "number": "a number"}
