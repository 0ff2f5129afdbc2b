"""The type of every value in a pipeline, and the rules that each kind of node puts on them."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from volery.protos.api.errors import did_you_mean
from volery.protos.pipeline import schema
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


def input_type(name: str, inputs: Mapping[str, schema.Input]) -> Type:
    spec, where = inputs[name], f"inputs.{name}"
    item: Item = "text" if spec.type.startswith("text") else "number"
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
    match node:
        case schema.Template():
            return [("text", ref) for ref in node.refs()]
        case schema.Beam(exclude=str(exclude)):
            return [("prompt", node.prompt), ("exclude", exclude)]
        case schema.Lookup(beam=str(beam)):
            return [("beam", f"{beam}.token_ids")]
        case schema.Lookup():
            return [("items", node.items)] if node.items else []
        case schema.Sum():
            return [("weights", ref) for ref in node.weights]
        case schema.TopK():
            return [("scores", node.scores), *(("carry", ref) for ref in node.carry.values())]
    return [("prompt", node.prompt)]


class NodeChecker:
    """Checks one node, given the types of all that comes before it."""

    def __init__(
        self,
        name: str,
        nodes: Mapping[str, schema.NodeSpec],
        catalogues: Mapping[str, schema.Catalogue],
        types: Mapping[Ref, Type],
    ) -> None:
        self._name = name
        self._nodes = nodes
        self._catalogues = catalogues
        self._types = types

    def ports(self) -> dict[str, Type]:
        """What the node gives. The port "" is the node's bare name."""
        match node := self._nodes[self._name]:
            case schema.Template():
                return {"": self._template(node)}
            case schema.Score():
                prompts = self._take("prompt", node.prompt, "prompt")
                self._head(node)
                ports: dict[str, Item] = {"": "number", "all": "vector", "label": "text"}
                return {port: prompts.of(item) for port, item in ports.items()}
            case schema.Embed():
                return {"": self._take("prompt", node.prompt, "prompt").of("vector")}
            case schema.Beam():
                return self._beam(node)
            case schema.Lookup():
                return self._lookup(node)
            case schema.Sum():
                self._require(bool(node.weights), "weights", "is empty")
                return {"": self._aligned("weights", list(node.weights), "number")}
            case schema.TopK():
                return self._top_k(node)

    def _template(self, node: schema.Template) -> Type:
        refs = node.refs()
        self._require(any(node.text), "text", "is empty")
        once = node.truncate is None or refs.count(node.truncate) == 1
        self._require(once, "truncate", "must name a placeholder that the text holds once")
        roomy = (node.max_total_tokens or node.max_tokens) >= node.max_tokens
        self._require(roomy, "max_total_tokens", "is below max_tokens")
        return self._aligned("text", refs, "text").of("prompt")

    def _head(self, node: schema.Score) -> None:
        distinct = len(set(node.labels)) == len(node.labels)
        self._require(distinct, "labels", "has a label twice")
        is_file = node.head not in ("labels", "classifier")
        known = not is_file or node.head.endswith(".safetensors")
        self._require(known, "head", "must be labels, classifier or a .safetensors file")
        self._require(is_file or not node.activation, "activation", "is for a head from a file")
        if node.head != "labels":
            self._require(not node.label_ids, "label_ids", "is for `head: labels`")
            return
        count = len(node.label_ids or node.labels)
        self._require(count > 0, "labels", "is missing; list the tokens to score, or give a head")
        paired = len(node.labels) in (0, count)
        self._require(paired, "label_ids", "must have one id for each label")
        enough = count > 1 or node.output in ("logit", "sigmoid")
        self._require(enough, "labels", "a probability needs two labels or more")

    def _beam(self, node: schema.Beam) -> dict[str, Type]:
        self._take("prompt", node.prompt, "prompt", many=False)
        if node.catalogue:
            self._catalogue(node.catalogue)
            self._require(not node.ignore_eos, "ignore_eos", "is for a search with no catalogue")
        else:
            given = {"exclude": node.exclude, "item_start": node.item_start or None}
            for key, value in (given | {"item_end": node.item_end}).items():
                self._require(value is None, key, "needs a catalogue")
        if node.exclude:
            self._take("exclude", node.exclude, "text", many=True)
        texts = Type("text", self._name, node.width)
        return {"text": texts, "token_ids": texts, "scores": texts.of("number")}

    def _lookup(self, node: schema.Lookup) -> dict[str, Type]:
        if node.beam:
            beam = self._nodes.get(node.beam)
            if not isinstance(beam, schema.Beam) or not beam.catalogue:
                raise self._fault("beam", "must name a beam node that has a catalogue")
            alone = not node.items and not node.catalogue
            self._require(alone, "beam", "takes the place of catalogue and items")
            if not node.max_items:
                raise self._fault("max_items", "is missing; one id may stand for several items")
            catalogue, found = beam.catalogue, Type("text", self._name, node.max_items)
            ports = {"items": found, "scores": found.of("number")}
        elif node.items and node.catalogue:
            self._require(not node.max_items, "max_items", "is for a lookup of a beam's results")
            catalogue, found = node.catalogue, self._take("items", node.items, "text")
            ports = {"items": found}
        else:
            raise self._fault("beam", "is missing; give beam, or both catalogue and items")
        fields = self._catalogue(catalogue).fields
        return ports | {column: found.of(item) for column, item in fields.items()}

    def _top_k(self, node: schema.TopK) -> dict[str, Type]:
        scores = self._take("scores", node.scores, "number", many=True)
        best = Type("number", self._name, min(node.k, scores.bound))
        ports = {"scores": best, "indices": best.of("index")}
        for port, ref in node.carry.items():
            carried, key = type_of(ref, self._types, f"nodes.{self._name}.carry"), f"carry.{port}"
            self._require(port.isidentifier() and port not in ports, key, "needs another name")
            self._require(carried.item != "prompt", key, "a prompt cannot be carried")
            aligned = carried.axis == scores.axis
            self._require(aligned, key, f"{ref} does not have one entry for each of {node.scores}")
            ports[port] = best.of(carried.item)
        return ports

    def _take(self, key: str, ref: Ref, item: Item, many: bool | None = None) -> Type:
        found = type_of(ref, self._types, f"nodes.{self._name}.{key}")
        wanted = f"{item}s" if many is None else Type(item, "any" if many else None)
        fits = found.item == item and many in (None, found.axis is not None)
        self._require(fits, key, f"takes {wanted}, and {ref} is {found}")
        by_ids = key in ("items", "exclude") and ref.endswith(".token_ids")
        self._require(not by_ids, key, "takes items by name, not by token ids")
        return found

    def _aligned(self, key: str, refs: list[Ref], item: Item) -> Type:
        """Single items go with every entry of a list. Two lists must share their axis."""
        lists = {found: ref for ref in refs if (found := self._take(key, ref, item)).axis}
        self._require(
            len(lists) < 2,
            key,
            f"{' and '.join(lists.values())} do not match entry by entry; "
            "an input can follow another with `each`",
        )
        return next(iter(lists), Type(item))

    def _catalogue(self, name: str) -> schema.Catalogue:
        hint = did_you_mean(name, self._catalogues)
        self._require(name in self._catalogues, "catalogue", f"{name} is not declared{hint}")
        return self._catalogues[name]

    def _require(self, holds: bool, key: str, problem: str) -> None:
        if not holds:
            raise self._fault(key, problem)

    def _fault(self, key: str, problem: str) -> Fault:
        return Fault(f"nodes.{self._name}.{key}", problem)


def type_of(ref: Ref, types: Mapping[Ref, Type], where: str) -> Type:
    if ref not in types:
        ports = [other for other in types if source_of(other) == source_of(ref)]
        hint = f"; there are {', '.join(ports)}" if ports else did_you_mean(ref, types)
        raise Fault(where, f"no value is called {ref}{hint}")
    return types[ref]


def source_of(ref: Ref) -> str:
    """The input or node that gives a value."""
    return ref.partition(".")[0]
