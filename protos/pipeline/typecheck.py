"""What each kind of node requires of the values that it takes, and the types that it gives."""

import re
from collections.abc import Mapping

from volery.protos.api.errors import did_you_mean
from volery.protos.pipeline import schema
from volery.protos.pipeline.expression import Kind, parse_expression
from volery.protos.pipeline.fields import Fault
from volery.protos.pipeline.schema import Placeholder, Ref
from volery.protos.pipeline.types import Item, Type, item_of, type_of

_WRITABLE: tuple[Item, ...] = "text", "number", "index"  # in a template or an expression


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
        if isinstance(node := self._nodes[self._name], schema.Adjustable):
            self._per_request(node)
        match node:
            case schema.Template():
                return {"": self._template(node)}
            case schema.Score():
                return self._score(node)
            case schema.Embed():
                return {"": self._take("prompt", node.prompt, "prompt").of("vector")}
            case schema.Beam():
                return self._beam(node)
            case schema.Nearest():
                return self._nearest(node)
            case schema.Filter():
                return self._filter(node)
            case schema.Formula():
                return {"": self._entrywise("expression", node.expression)}
            case schema.Python():
                return {"": self._python(node)}
            case schema.Lookup():
                return self._lookup(node)
            case schema.Sum():
                self._require(bool(node.weights), "weights", "is empty")
                return {"": self._aligned("weights", list(node.weights), "number")}
            case schema.TopK():
                return self._top_k(node)

    def _per_request(self, node: schema.Adjustable) -> None:
        for key, ref in node.per_request.items():
            choices = f"only {', '.join(node.adjustable)} can be taken from a request"
            self._require(key in node.adjustable, f"per_request.{key}", choices)
            item: Item = "text" if isinstance(getattr(node, key), str) else "number"
            self._take(f"per_request.{key}", ref, item, many=False)

    def _template(self, node: schema.Template) -> Type:
        refs = node.refs()
        self._require(any(node.text), "text", "is empty")
        once = all(refs.count(ref) == node.truncate.count(ref) == 1 for ref in node.truncate)
        self._require(once, "truncate", "must name a placeholder that the text holds once")
        self._require(len(node.truncate) <= 2, "truncate", "may name two placeholders at most")
        roomy = (node.max_total_tokens or node.max_tokens) >= node.max_tokens
        self._require(roomy, "max_total_tokens", "is below max_tokens")
        return self._aligned("text", refs, *_WRITABLE).of("prompt")

    def _score(self, node: schema.Score) -> dict[str, Type]:
        prompts = self._take("prompt", node.prompt, "prompt")
        self._head(node)
        if self._aligned("features", node.features, "number", "index").axis not in (
            None,
            prompts.axis,
        ):
            raise self._fault("features", f"must have one entry for each of {node.prompt}")
        ports: dict[str, Item] = {"": "number", "all": "vector", "label": "text"}
        ports |= {"logit": "number", "logits": "vector"}
        return {port: prompts.of(item) for port, item in ports.items()}

    def _head(self, node: schema.Score) -> None:
        distinct = len(set(node.labels)) == len(node.labels)
        self._require(distinct, "labels", "has a label twice")
        is_file = node.head not in ("labels", "classifier")
        known = not is_file or node.head.endswith(".safetensors")
        self._require(known, "head", "must be labels, classifier or a .safetensors file")
        self._require(is_file or not node.activation, "activation", "is for a head from a file")
        self._require(is_file or not node.features, "features", "is for a head from a file")
        self._require(is_file or not node.pooling, "pooling", "is for a head from a file")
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
            self._search(node)
            self._require(not node.ignore_eos, "ignore_eos", "is for a search with no catalogue")
        else:
            given = {"exclude": node.exclude, "item_start": node.item_start or None}
            for key, value in (given | {"item_end": node.item_end, "where": node.where}).items():
                self._require(value is None, key, "needs a catalogue")
        texts = Type("text", self._name, node.width)
        return {"text": texts, "token_ids": texts, "scores": texts.of("number")}

    def _nearest(self, node: schema.Nearest) -> dict[str, Type]:
        self._require(bool(node.catalogue), "catalogue", "is missing")
        catalogue = self._search(node)
        self._take("vector", node.vector, "vector", many=False)
        if node.text is None:
            has_vectors = catalogue.fields.get(node.field or "") == "vector"
            self._require(has_vectors, "field", "must name a field of type vector; or give `text`")
            self._require(not node.max_tokens, "max_tokens", "is for a search with `text`")
        else:
            self._require(not node.field, "text", "takes the place of `field`")
            embeds = isinstance(self._nodes.get(node.vector), schema.Embed)
            self._require(embeds, "text", "needs `vector` to be an embed node, for its model")
            columns = _columns(catalogue)
            names = [x.ref for x in schema.split_template(node.text) if isinstance(x, Placeholder)]
            known = bool(names) and columns.keys() >= {*names}
            self._require(known, "text", f"its placeholders must be among {', '.join(columns)}")
        found = Type("text", self._name, node.k)
        fields = {column: found.of(item) for column, item in catalogue.fields.items()}
        return {"items": found, "scores": found.of("number")} | fields

    def _search(self, node: schema.Search) -> schema.Catalogue:
        catalogue = self._catalogue(str(node.catalogue))
        if node.exclude:
            self._take("exclude", node.exclude, "text", many=True)
        if node.where is None:
            return catalogue
        columns = _columns(catalogue)
        for name in parse_expression(node.where).names:
            twice = f"{name} is both a field and a value of the pipeline; rename one"
            is_field = name in columns or name in catalogue.fields
            self._require(not is_field or name not in self._types, "where", twice)
        for ref in parse_expression(node.where).values:
            alone = ref in columns or not self._take("where", ref, *_WRITABLE).axis
            self._require(alone, "where", f"{ref} is a list, so it can only follow `in`")
        kind = self._expression("where", node.where, columns)
        self._require(kind == "number", "where", "gives text, and must be a condition")
        return catalogue

    def _filter(self, node: schema.Filter) -> dict[str, Type]:
        passes = self._entrywise("where", node.where)
        self._require(passes.item == "number", "where", "gives text, and must be a condition")
        self._require(bool(passes.axis), "where", "must read a list, to choose among its entries")
        kept = Type("index", self._name, passes.bound)
        return self._carried(node.carry, passes, "the list in `where`", {"indices": kept})

    def _entrywise(self, key: str, text: str) -> Type:
        along = self._aligned(key, parse_expression(text).values, *_WRITABLE)
        return along.of(self._expression(key, text, {}))

    def _expression(self, key: str, text: str, columns: Mapping[str, Kind]) -> Kind:
        def kind_of(name: str) -> Kind:
            if name in columns:
                return columns[name]
            return "text" if self._take(key, name, *_WRITABLE).item == "text" else "number"

        for name in parse_expression(text).lists:
            is_list = name not in columns and self._take(key, name, *_WRITABLE).axis
            problem = f"{name} follows `in`, and is no list; for part of a text, use contains()"
            self._require(bool(is_list), key, problem)
        try:
            return parse_expression(text).kind(kind_of)
        except Fault:
            raise
        except ValueError as error:
            raise self._fault(key, str(error)) from None

    def _python(self, node: schema.Python) -> Type:
        named = re.fullmatch(r"([\w.]+|.+\.py):\w+", node.function)
        self._require(bool(named), "function", "must be MODULE:NAME or FILE.py:NAME")
        for ref in node.arguments.values():
            self._take("arguments", ref, *_WRITABLE, "vector")
        if node.returns == (item := item_of(node.returns)):
            single = not (node.each or node.max_items)
            self._require(single, "returns", "max_items and each are for lists")
            return Type(item)
        one_bound = bool(node.each) != bool(node.max_items)
        self._require(one_bound, "max_items", "a list needs either max_items or each")
        if node.each:
            return self._take("each", node.each, *_WRITABLE, "vector", many=True).of(item)
        return Type(item, self._name, node.max_items or 1)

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
        return self._carried(node.carry, scores, node.scores, ports)

    def _carried(
        self, carry: Mapping[str, Ref], along: Type, source: str, ports: dict[str, Type]
    ) -> dict[str, Type]:
        """The ports, and one more for each list that is carried."""
        for port, ref in carry.items():
            carried, key = type_of(ref, self._types, f"nodes.{self._name}.carry"), f"carry.{port}"
            self._require(port.isidentifier() and port not in ports, key, "needs another name")
            self._require(carried.item != "prompt", key, "a prompt cannot be carried")
            aligned = carried.axis == along.axis
            self._require(aligned, key, f"{ref} does not have one entry for each of {source}")
            ports[port] = ports["indices"].of(carried.item)
        return ports

    def _take(
        self, key: str, ref: Ref, item: Item, *others: Item, many: bool | None = None
    ) -> Type:
        found = type_of(ref, self._types, f"nodes.{self._name}.{key}")
        wanted = f"{item}s" if many is None else Type(item, "any" if many else None)
        fits = found.item in (item, *others) and many in (None, found.axis is not None)
        self._require(fits, key, f"takes {wanted}, and {ref} is {found}")
        by_ids = key in ("items", "exclude") and ref.endswith(".token_ids")
        self._require(not by_ids, key, "takes items by name, not by token ids")
        return found

    def _aligned(self, key: str, refs: list[Ref], item: Item, *others: Item) -> Type:
        """Single items go with every entry of a list. Two lists must share their axis."""
        taken = {ref: self._take(key, ref, item, *others).of(item) for ref in refs}
        lists = {found: ref for ref, found in taken.items() if found.axis}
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


def _columns(catalogue: schema.Catalogue) -> dict[str, Kind]:
    """Those that an expression or a text may name."""
    fields = {name: kind for name, kind in catalogue.fields.items() if kind != "vector"}
    return {catalogue.item: "text", **fields}
