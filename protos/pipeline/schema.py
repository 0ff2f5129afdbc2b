"""The keys of a pipeline file, one class for each section. docs/pipelines.md describes them.

A `Ref` names a value: an input, a node, or a node's port, as in `search.scores`.
"""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from volery.protos.pipeline.fields import Within

FORMAT = 1
MAX_WIDTH = 512

Ref = str
Count = Annotated[int, Within(1, 1 << 24)]
Number = Annotated[float, Within(-1e30, 1e30)]
FieldType = Literal["text", "number"]
Precision = Literal["full", "fp8", "fp8-all"]


@dataclass(frozen=True, kw_only=True)
class Input:
    type: Literal["text", "texts", "number", "numbers"]
    max_items: Count | None = None
    each: Ref | None = None  # has one entry for each of this other list's
    default: Any = None


@dataclass(frozen=True, kw_only=True)
class Field:
    type: FieldType
    default: Any = None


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


class Placeholder(NamedTuple):
    ref: Ref


@dataclass(frozen=True, kw_only=True)
class Template:
    text: list[str]  # parts, which are tokenised apart
    max_tokens: Count
    max_total_tokens: Count | None = None
    truncate: Ref | None = None
    add_special_tokens: bool = True

    def parts(self) -> list[list[str | Placeholder]]:
        """Raises ValueError for a brace that is neither doubled nor part of a placeholder."""
        return [_split(part) for part in self.text]

    def refs(self) -> list[Ref]:
        return [x.ref for part in self.parts() for x in part if isinstance(x, Placeholder)]


def _split(text: str) -> list[str | Placeholder]:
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
    precision: Precision | None = None


@dataclass(frozen=True, kw_only=True)
class Score(ModelNode):
    head: str = "labels"  # or "classifier", or a safetensors file
    labels: list[str] = field(default_factory=list)
    label_ids: list[int] = field(default_factory=list)
    label: str | None = None
    activation: Literal["relu", "gelu", "silu", "tanh"] | None = None
    output: Literal["probability", "log_probability", "sigmoid", "logit"] = "probability"


@dataclass(frozen=True, kw_only=True)
class Embed(ModelNode):
    pooling: Literal["last", "mean"] = "last"
    normalize: bool = True


@dataclass(frozen=True, kw_only=True)
class Beam(ModelNode):
    width: Annotated[int, Within(1, MAX_WIDTH)]
    steps: Annotated[int, Within(1, 1024)]
    length_penalty: Annotated[float, Within(-10, 10)] = 1.0
    ignore_eos: bool = False
    catalogue: str | None = None
    exclude: Ref | None = None
    item_start: str = ""
    item_end: str | None = None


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


NodeSpec = Template | Score | Embed | Beam | Lookup | Sum | TopK

KINDS: dict[str, type[NodeSpec]] = {
    "template": Template,
    "score": Score,
    "embed": Embed,
    "beam": Beam,
    "lookup": Lookup,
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
