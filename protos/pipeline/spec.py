"""Reads a pipeline file, and refuses all that can be known to be wrong without its models."""

import graphlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from volery.protos.api.errors import InvalidRequest, SetupError, did_you_mean
from volery.protos.pipeline import schema
from volery.protos.pipeline.expression import parse_expression
from volery.protos.pipeline.fields import Fault, as_mapping, convert, fill
from volery.protos.pipeline.inputs import check_value
from volery.protos.pipeline.schema import Ref
from volery.protos.pipeline.typecheck import NodeChecker
from volery.protos.pipeline.types import Type, input_type, reads, source_of, type_of

# Clients pass inputs as keyword arguments, beside the options of a call.
CALL_OPTIONS = (
    "self",
    "pipeline_name",
    "timeout",
    "request_id",
    "bid",
    "value",
    "cache_salt",
    "idempotency_key",
)


@dataclass(frozen=True, kw_only=True)
class PipelineSpec:
    file: Path  # other files are found relative to it
    name: str
    max_batch: int
    inputs: dict[str, schema.Input]
    catalogues: dict[str, schema.Catalogue]
    nodes: dict[str, schema.NodeSpec]  # each after those that it reads
    outputs: dict[str, Ref]
    types: dict[Ref, Type]
    copies: Mapping[str, Path] = field(default_factory=dict)  # of its files, if it was deployed

    def files(self) -> list[str]:
        """All that it names, apart from models, as it names them."""
        named = [x for c in self.catalogues.values() for x in (c.file, *c.vector_files.values())]
        for node in self.nodes.values():
            if isinstance(node, schema.Score) and node.head.endswith(".safetensors"):
                named.append(node.head)
            elif isinstance(node, schema.Python) and node.file:
                named.append(node.file)
        return list(dict.fromkeys(named))

    def is_used(self, ref: Ref) -> bool:
        return ref in self.outputs.values() or bool(self.readers(ref))

    def beside(self, name: str) -> Path:
        if name in self.copies:
            return self.copies[name]
        return self.file.parent / Path(name).expanduser()

    def readers(self, ref: Ref) -> dict[str, schema.NodeSpec]:
        return {n: x for n, x in self.nodes.items() if any(r == ref for _, r in reads(x))}

    def models(self) -> set[str | None]:
        """None stands for the served model."""
        return {x.model for x in self.nodes.values() if isinstance(x, schema.ModelNode)}

    def fault(self, where: str, problem: object) -> SetupError:
        return SetupError(f"{self.file}: {where}: {problem}")


def parse_pipeline(values: Mapping[str, Any], file: Path) -> PipelineSpec:
    try:
        return _parse(values, file)
    except Fault as fault:
        raise SetupError(f"{file}: {fault}") from None


def _parse(values: Mapping[str, Any], file: Path) -> PipelineSpec:
    if convert(int, values.get("format") or schema.FORMAT, "format") != schema.FORMAT:
        raise Fault("format", f"is {values['format']}; this Volery reads format {schema.FORMAT}")
    top = fill(schema.PipelineFile, values, "")
    _check_names(top)
    inputs = {
        name: fill(schema.Input, {"type": x} if isinstance(x, str) else x, f"inputs.{name}")
        for name, x in top.inputs.items()
    }
    catalogues = {name: _catalogue(name, x) for name, x in top.catalogues.items()}
    unordered = {name: _node(name, x, top, file, catalogues) for name, x in top.nodes.items()}
    nodes = _in_order(unordered, inputs, catalogues)

    types = {name: input_type(name, inputs) for name in inputs}
    for name in nodes:
        for port, found in NodeChecker(name, nodes, catalogues, types).ports().items():
            types[f"{name}.{port}".rstrip(".")] = found
    for name, ref in top.outputs.items():
        if type_of(ref, types, f"outputs.{name}").item == "prompt":
            raise Fault(f"outputs.{name}", "a prompt cannot be an output")
    spec = PipelineSpec(
        file=file,
        name=top.name,
        max_batch=top.max_batch,
        inputs={name: _typed_default(name, x, types[name]) for name, x in inputs.items()},
        catalogues=catalogues,
        nodes=nodes,
        outputs=top.outputs,
        types=types,
    )
    _check_uses(spec)
    return spec


def _check_names(top: schema.PipelineFile) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,63}", top.name, re.ASCII):
        raise Fault("name", "must be up to 64 letters, digits, dots, dashes and underscores")
    for section in ("inputs", "catalogues", "nodes", "outputs"):
        for name in getattr(top, section):
            if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
                raise Fault(f"{section}.{name}", "a name is a letter, then letters, digits and _")
    for name in top.inputs:
        if name in top.nodes or name in CALL_OPTIONS:
            owner = "a node" if name in top.nodes else "an option of the call"
            raise Fault(f"inputs.{name}", f"the name belongs to {owner}")
    if not top.outputs:
        raise Fault("outputs", "is empty")


def _catalogue(name: str, values: object) -> schema.Catalogue:
    where = f"catalogues.{name}"
    keys = {"file": values} if isinstance(values, str) else values
    section = fill(schema.CatalogueSection, keys, where)
    kinds, defaults, vector_files = {}, {}, {}
    for column, written in section.fields.items():
        place = f"{where}.fields.{column}"
        if not column.isidentifier() or column in ("items", "scores"):
            raise Fault(place, "cannot be the name of a lookup's port")
        if not isinstance(written, Mapping):
            written = {"type": convert(schema.FieldType, written, place)}
        found = fill(schema.Field, written, place)
        kinds[column] = found.type
        if found.file is not None:
            if found.type != "vector" or not found.file.endswith(".npy"):
                raise Fault(f"{place}.file", "must be a .npy file, for a field of type vector")
            vector_files[column] = found.file
        if found.default is not None:
            if found.type == "vector":
                raise Fault(f"{place}.default", "a vector has no default")
            kind = str if found.type == "text" else schema.Number
            defaults[column] = convert(kind, found.default, f"{place}.default")
    return schema.Catalogue(
        file=section.file,
        item=section.item,
        semantic_id=section.semantic_id,
        fields=kinds,
        defaults=defaults,
        vector_files=vector_files,
    )


def _node(
    name: str,
    values: object,
    top: schema.PipelineFile,
    file: Path,
    catalogues: Mapping[str, schema.Catalogue],
) -> schema.NodeSpec:
    where, keys = f"nodes.{name}", dict(as_mapping(values, f"nodes.{name}"))
    if not isinstance(kind := keys.pop("kind", None), str) or kind not in schema.KINDS:
        raise Fault(f"{where}.kind", f"must be one of {', '.join(schema.KINDS)}, not {kind}")
    node: schema.NodeSpec = fill(schema.KINDS[kind], keys, where)
    _check_syntax(node, where)
    if (
        isinstance(node, schema.Search)
        and node.where
        and (own := catalogues.get(node.catalogue or ""))
    ):
        columns = own.item, *own.fields
        names = parse_expression(node.where).names
        node = replace(node, where_refs=[x for x in names if x not in columns])
    if isinstance(node, schema.ModelNode):
        model, adapter = (_folder_or_hub_name(x, file) for x in (node.model, node.adapter))
        return replace(
            node, model=model, adapter=adapter, precision=node.precision or top.precision
        )
    return node


def _check_syntax(node: schema.NodeSpec, where: str) -> None:
    for key in ("text", "where", "expression"):
        if (written := getattr(node, key, None)) is None:
            continue
        try:
            for part in [written] if isinstance(written, str) else written:
                (schema.split_template if key == "text" else parse_expression)(part)
        except ValueError as error:
            raise Fault(f"{where}.{key}", str(error)) from None


def _in_order(
    nodes: dict[str, schema.NodeSpec],
    inputs: Iterable[str],
    catalogues: Mapping[str, schema.Catalogue],
) -> dict[str, schema.NodeSpec]:
    known = [*inputs, *nodes]
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for name, node in nodes.items():
        sorter.add(name)
        for key, ref in reads(node):
            if (source := source_of(ref)) not in known:
                searches = key == "where" and isinstance(node, schema.Search)
                fields = [x for c in catalogues.values() for x in c.fields if searches]
                hint = did_you_mean(source, known + fields)
                problem = f"no {'field, ' * searches}input or node is called {source}{hint}"
                raise Fault(f"nodes.{name}.{key}", problem)
            sorter.add(name, source)
    try:
        return {name: nodes[name] for name in sorter.static_order() if name in nodes}
    except graphlib.CycleError as error:
        source, name, *_ = cycle = error.args[1]
        key = next(key for key, ref in reads(nodes[name]) if source_of(ref) == source)
        raise Fault(f"nodes.{name}.{key}", f"makes a cycle: {' -> '.join(cycle)}") from None


def _typed_default(name: str, spec: schema.Input, found: Type) -> schema.Input:
    if spec.default is None:
        return spec
    where, item = f"inputs.{name}.default", str if found.item == "text" else float
    is_list = found.axis or found.item == "vector"
    value = convert(list[item] if is_list else item, spec.default, where)  # type: ignore[valid-type]
    if spec.choices and value not in spec.choices:
        raise Fault(where, "is not one of the choices")
    try:
        return replace(spec, default=check_value(name, value, found))
    except InvalidRequest as error:
        raise Fault(where, error.problem) from None


def _check_uses(spec: PipelineSpec) -> None:
    """What nothing uses is most often a misspelt placeholder."""
    refs = [ref for node in spec.nodes.values() for _, ref in reads(node)]
    used = set(map(source_of, [*refs, *spec.outputs.values()]))
    for section, names in (("nodes", spec.nodes), ("inputs", spec.inputs)):
        for name in names:
            if name not in used:
                raise Fault(f"{section}.{name}", "no node or output uses it")
    for name in spec.catalogues:
        if all(getattr(node, "catalogue", None) != name for node in spec.nodes.values()):
            raise Fault(f"catalogues.{name}", "no node uses it")
    for name, node in spec.nodes.items():
        models = {getattr(reader, "model", None) for reader in spec.readers(name).values()}
        if isinstance(node, schema.Template) and len(models) > 1:
            raise Fault(f"nodes.{name}", "two models read it; give each its own template")


def _folder_or_hub_name(name: str | None, file: Path) -> str | None:
    if name and (name.startswith(".") or (file.parent / name).is_dir()):
        return str(file.parent / name)
    return name or None
