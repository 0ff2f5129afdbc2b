"""The types of a pipeline's values, and which values each node reads."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from volery.protos.api.errors import did_you_mean
from volery.protos.pipeline import schema
from volery.protos.pipeline.expression import parse_expression
from volery.protos.pipeline.fields import Fault
from volery.protos.pipeline.schema import Ref

Item = Literal["text", "number", "vector", "index", "prompt"]


class Type(NamedTuple):
    """One item, or a list of up to `bound`. Lists along the same axis match entry by entry."""

    item: Item
    axis: str | None = None  # the input or node that decides the list's length and order
    bound: int = 1

    def of(self, item: Item) -> "Type":
        return self._replace(item=item)

    def __str__(self) -> str:
        return f"a list of {self.item}s" if self.axis else f"one {self.item}"


def item_of(declared: schema.ValueType) -> Item:
    return "vector" if declared == "vector" else "text" if declared[0] == "t" else "number"


def input_type(name: str, inputs: Mapping[str, schema.Input]) -> Type:
    spec, where, item = inputs[name], f"inputs.{name}", item_of(inputs[name].type)
    if spec.choices and spec.type != "text":
        raise Fault(f"{where}.choices", "is for an input of type text")
    if spec.type == item:
        if spec.max_items or spec.each:
            raise Fault(f"{where}.type", f"max_items and each are for lists: {item}s, not {item}")
        return Type(item)
    if spec.each:
        leader = inputs.get(spec.each)
        if spec.max_items or not leader or not leader.max_items:
            raise Fault(f"{where}.each", "must name a list input, and take the place of max_items")
        return Type(item, spec.each, leader.max_items)
    if not spec.max_items:
        raise Fault(f"{where}.max_items", "is missing; every list needs a bound")
    return Type(item, name, spec.max_items)


def reads(node: schema.NodeSpec) -> list[tuple[str, Ref]]:
    """The values that a node takes, each with the key that names it."""
    keys: dict[str, list[Ref | None]] = {}
    match node:
        case schema.Template():
            keys["text"] = [*node.refs()]
        case schema.Score():
            keys["features"] = [*node.features]
        case schema.Nearest():
            keys["vector"] = [node.vector]
        case schema.Lookup():
            keys = {"beam": [f"{node.beam}.token_ids"]} if node.beam else {"items": [node.items]}
        case schema.Sum():
            keys["weights"] = [*node.weights]
        case schema.TopK():
            keys = {"scores": [node.scores], "carry": [*node.carry.values()]}
        case schema.Filter():
            keys = {"where": [*parse_expression(node.where).names], "carry": [*node.carry.values()]}
        case schema.Formula():
            keys["expression"] = [*parse_expression(node.expression).names]
        case schema.Python():
            keys = {"arguments": [*node.arguments.values()], "each": [node.each]}
    if isinstance(node, schema.ModelNode):
        keys["prompt"] = [node.prompt]
    if isinstance(node, schema.Search):
        keys |= {"exclude": [node.exclude], "where": [*node.where_refs]}
    if isinstance(node, schema.Adjustable):
        keys["per_request"] = [*node.per_request.values()]
    return [(key, ref) for key, refs in keys.items() for ref in refs if ref]


def type_of(ref: Ref, types: Mapping[Ref, Type], where: str) -> Type:
    if ref not in types:
        ports = [other for other in types if source_of(other) == source_of(ref)]
        hint = f"; there are {', '.join(ports)}" if ports else did_you_mean(ref, types)
        raise Fault(where, f"no value is called {ref}{hint}")
    return types[ref]


def source_of(ref: Ref) -> str:
    """The input or node that gives a value."""
    return ref.partition(".")[0]
