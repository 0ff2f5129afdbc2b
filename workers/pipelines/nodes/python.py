"""The `python` node: it calls a function that the pipeline's file names."""

import copy
import importlib
import importlib.util
import inspect
import logging
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError, first_line
from volery.protos.pipeline import schema
from volery.protos.pipeline.inputs import check_value
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.pipeline.types import Type
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Node

logger = logging.getLogger(__name__)

_ANNOTATIONS: dict[str, Any] = {"text": str, "number": float, "index": int, "vector": list[float]}


class PythonNode(Node):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Python) -> None:
        super().__init__(name, spec)
        self._node, self._function = node, load_function(name, spec, node)

    def prepare(self, job: Job) -> None:
        """A ValueError is the function's way to refuse a request."""
        arguments = {}
        for key, ref in self._node.arguments.items():
            entries = copy.deepcopy(self.entries(job, ref))
            arguments[key] = entries if self.is_list(ref) else entries[0]
        try:
            result = self._function(**arguments)
            result = list(result) if isinstance(result, Iterator) else result  # it runs only now
        except ValueError as error:
            raise InvalidRequest(self.name, first_line(error)) from None
        except (Exception, SystemExit) as error:
            logger.exception("node %s of %s failed", self.name, self.spec.name)
            raise GenerationFailed(f"node {self.name} raised {type(error).__name__}") from None
        try:
            result = check_value("its result", result, self.spec.types[self.name])
        except InvalidRequest as error:
            raise GenerationFailed(f"node {self.name}: {error}") from None
        if (each := self._node.each) and len(result) != len(job.values[each]):
            sizes = f"{len(result)} entries, and {each} has {len(job.values[each])}"
            raise GenerationFailed(f"node {self.name}: its result has {sizes}")
        job.values[self.name] = result


def load_function(name: str, spec: PipelineSpec, node: schema.Python) -> Callable[..., Any]:
    """Raises SetupError, with a message that starts with the key at fault."""
    place, _, attribute = node.function.rpartition(":")
    try:
        module = _run_file(spec, node.file) if node.file else importlib.import_module(place)
        function = getattr(module, attribute)
        signature, hints = inspect.signature(function), typing.get_type_hints(function)
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise SetupError(f"function: cannot load {node.function} ({cause})") from error
    try:
        signature.bind(**node.arguments)
    except TypeError as error:
        raise SetupError(f"arguments: do not fit {attribute}: {error}") from None
    for key, ref in (node.arguments | {"return": name}).items():
        if _as_lists(hints.get(key)) != (wanted := _annotation(spec.types[ref])):
            what = "its result" if key == "return" else key
            shown = inspect.formatannotation(wanted)
            raise SetupError(f"function: {attribute} must annotate {what} as {shown}")
    if inspect.iscoroutinefunction(function):
        raise SetupError(f"function: {attribute} must not be async")
    return function


def _run_file(spec: PipelineSpec, file: str) -> Any:
    """Anew for each load, so that a deployment gets the present code."""
    found = importlib.util.spec_from_file_location(f"{spec.name} {file}", spec.beside(file))
    assert found
    sys.modules[found.name] = module = importlib.util.module_from_spec(found)
    exec(compile(spec.beside(file).read_bytes(), spec.beside(file), "exec"), vars(module))
    return module


def _annotation(found: Type) -> Any:
    item = _ANNOTATIONS[found.item]
    return list[item] if found.axis else item  # type: ignore[valid-type]


def _as_lists(hint: Any) -> Any:
    if typing.get_origin(hint) in (list, Sequence) and (entry := typing.get_args(hint)):
        return list[_as_lists(entry[0])]  # type: ignore[misc]
    return hint
