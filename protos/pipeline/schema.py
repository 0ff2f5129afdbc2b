"""The keys of a pipeline file, one class for each section. docs/pipelines.md describes them.

A `Ref` names a value: an input, a node, or a node's port, as in `search.scores`.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from volery.protos.pipeline.fields import DERIVED, Within

FORMAT = 1
MAX_WIDTH = 512
MAX_NEAREST = 10_000
MAX_DIMENSIONS = 1 << 16

Ref = str
Count = Annotated[int, Within(1, 1 << 24)]
Number = Annotated[float, Within(-1e30, 1e30)]
FieldType = Literal["text", "number", "vector"]
ValueType = Literal["text", "texts", "number", "numbers", "vector"]
Pooling = Literal["cls", "mean", "last"]
Precision = Literal["full", "fp8", "fp8-all"]


@dataclass(frozen=True, kw_only=True)
class Input:
    type: ValueType
    max_items: Count | None = None
    each: Ref | None = None  # has one entry for each of this other list's
    default: Any = None
    choices: dict[str, str] = field(default_factory=dict)  # and what a template writes for each


@dataclass(frozen=True, kw_only=True)
class Field:
    type: FieldType
    default: Any = None
    file: str | None = None  # of vectors, in place of a column


@dataclass(frozen=True, kw_only=True)
class CatalogueSection:
    file: str
    item: str = "item"  # this key and those below name columns
    semantic_id: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # each a Field, or only its type


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """A CatalogueSection, with its fields checked."""

    file: str
    item: str = "item"
    semantic_id: str | None = None
    fields: dict[str, FieldType] = field(default_factory=dict)
    defaults: dict[str, str | float] = field(default_factory=dict)  # for those fields' blank cells
    vector_files: dict[str, str] = field(default_factory=dict)  # by field


class Placeholder(NamedTuple):
    ref: Ref


@dataclass(frozen=True, kw_only=True)
class Adjustable:
    """A node that can take some of its keys from each request."""

    adjustable: ClassVar[tuple[str, ...]]
    per_request: dict[str, Ref] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Template(Adjustable):
    adjustable = "truncate_to", "truncate_value_to", "truncate_side"

    text: list[str]  # parts, which are tokenised apart
    max_tokens: Count
    max_total_tokens: Count | None = None
    truncate: list[Ref] = field(default_factory=list)
    truncate_to: Annotated[int, Within(-1, 1 << 24)] = -1  # max_tokens; with 0, nothing is cut
    truncate_value_to: Annotated[int, Within(0, 1 << 24)] = 0  # no bound of its own
    truncate_side: Literal["right", "left"] = "right"
    add_special_tokens: bool = True

    def parts(self) -> list[list[str | Placeholder]]:
        """Raises ValueError for a brace that is neither doubled nor part of a placeholder."""
        return [split_template(part) for part in self.text]

    def refs(self) -> list[Ref]:
        return [x.ref for part in self.parts() for x in part if isinstance(x, Placeholder)]


def split_template(text: str) -> list[str | Placeholder]:
    pieces: list[str | Placeholder] = []
    for match in re.finditer(r"((?:[^{}]|\{\{|\}\})+)|\{ *([\w.]+) *\}|(.)", text):
        literal, ref, stray = match.groups()
        if stray:
            raise ValueError(f"a lone {stray}; write {stray * 2} for the character, or {{name}}")
        pieces.append(Placeholder(ref) if ref else re.sub(r"([{}])\1", r"\1", literal))
    return pieces


@dataclass(frozen=True, kw_only=True)
class ModelNode:
    prompt: Ref
    model: str | None = None
    adapter: str | None = None
    precision: Precision | None = None


@dataclass(frozen=True, kw_only=True)
class Score(ModelNode):
    head: str = "labels"  # or "classifier", or a safetensors file
    labels: list[str] = field(default_factory=list)
    label_ids: list[int] = field(default_factory=list)
    label: str | None = None
    activation: Literal["relu", "gelu", "silu", "tanh"] | None = None
    output: Literal["probability", "log_probability", "sigmoid", "logit"] = "probability"
    pooling: Pooling | None = None
    features: list[Ref] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Embed(ModelNode, Adjustable):
    adjustable = "normalize", "dimensions"

    pooling: Pooling | None = None
    normalize: bool = True
    dimensions: Annotated[int, Within(0, MAX_DIMENSIONS)] = 0  # all


@dataclass(frozen=True, kw_only=True)
class Search:
    """A node that finds a catalogue's items."""

    catalogue: str | None = None
    exclude: Ref | None = None
    where: str | None = None
    where_refs: list[Ref] = field(default_factory=list, metadata=DERIVED)  # the rest are fields


@dataclass(frozen=True, kw_only=True)
class Beam(ModelNode, Search):
    width: Annotated[int, Within(1, MAX_WIDTH)]
    steps: Annotated[int, Within(1, 1024)]
    length_penalty: Annotated[float, Within(-10, 10)] = 1.0
    ignore_eos: bool = False
    item_start: str = ""
    item_end: str | None = None


@dataclass(frozen=True, kw_only=True)
class Nearest(Search):
    vector: Ref
    k: Annotated[int, Within(1, MAX_NEAREST)]
    field: str | None = None  # that has the items' vectors
    text: str | None = None  # or else what to embed for each item
    max_tokens: Count | None = None  # of that
    metric: Literal["cosine", "dot"] = "cosine"


@dataclass(frozen=True, kw_only=True)
class Lookup:
    beam: str | None = None
    max_items: Count | None = None
    catalogue: str | None = None
    items: Ref | None = None


@dataclass(frozen=True, kw_only=True)
class Sum:
    weights: dict[Ref, Number]
    bias: Number = 0.0


@dataclass(frozen=True, kw_only=True)
class TopK:
    scores: Ref
    k: Count
    carry: dict[str, Ref] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Filter:
    where: str
    carry: dict[str, Ref] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Formula:
    expression: str


@dataclass(frozen=True, kw_only=True)
class Python:
    function: str  # MODULE:NAME or FILE.py:NAME
    arguments: dict[str, Ref] = field(default_factory=dict)
    returns: ValueType
    max_items: Count | None = None  # these two are as for an input
    each: Ref | None = None

    @property
    def file(self) -> str | None:
        return place if (place := self.function.rpartition(":")[0]).endswith(".py") else None


ListSpec = Lookup | Sum | TopK | Filter | Formula | Python
NodeSpec = Template | Score | Embed | Beam | Nearest | ListSpec

KINDS: dict[str, type[NodeSpec]] = {
    "template": Template,
    "score": Score,
    "embed": Embed,
    "beam": Beam,
    "nearest": Nearest,
    "lookup": Lookup,
    "filter": Filter,
    "formula": Formula,
    "python": Python,
    "sum": Sum,
    "top_k": TopK,
}


@dataclass(frozen=True, kw_only=True)
class PipelineFile:
    format: int = FORMAT
    name: str
    max_batch: Annotated[int, Within(1, 256)] = 8
    precision: Precision = "full"
    inputs: dict[str, Any]
    catalogues: dict[str, Any] = field(default_factory=dict)
    nodes: dict[str, Any]
    outputs: dict[str, Ref]
