"""The `filter` and `formula` nodes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from volery.protos.api.errors import InvalidRequest
from volery.protos.pipeline import schema
from volery.protos.pipeline.expression import parse_expression
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.pipelines.evaluate import evaluate, holds
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Node


class _ExpressionNode(Node):
    def __init__(self, name: str, spec: PipelineSpec, text: str) -> None:
        super().__init__(name, spec)
        self._expression = parse_expression(text)
        self._list = next(filter(self.is_list, self._expression.values), None)

    def _evaluate(self, job: Job) -> NDArray[Any]:
        size = len(job.values[self._list]) if self._list else 1
        return evaluate(self._expression, self.columns(job, self._expression.names), size)


class FilterNode(_ExpressionNode):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Filter) -> None:
        super().__init__(name, spec, node.where)
        self._carry = node.carry

    def prepare(self, job: Job) -> None:
        places = np.flatnonzero(holds(self._evaluate(job))).tolist()
        job.values[f"{self.name}.indices"] = places
        for port, ref in self._carry.items():
            job.values[f"{self.name}.{port}"] = [job.values[ref][i] for i in places]


class FormulaNode(_ExpressionNode):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Formula) -> None:
        super().__init__(name, spec, node.expression)

    def prepare(self, job: Job) -> None:
        results = self._evaluate(job)
        if self.spec.types[self.name].item == "number":
            results = results.astype(np.float64)
            if not (sound := np.abs(results) <= 1e30).all():
                entry = f" for entry {sound.argmin()}" if self._list else ""
                raise InvalidRequest(self.name, f"gives {results[sound.argmin()]}{entry}")
        job.give(self.name, results.tolist(), self._list is not None)
