"""The nodes that work on lists: `lookup`, `sum` and `top_k`."""

import math
import reprlib
from functools import partial

import torch

from volery.protos.errors import InvalidRequest
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.pipelines.catalogue import Catalogue
from volery.workers.pipelines.graphs import lists
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import REQUESTS, Node, Read, Stage, TensorNode


class LookupNode(Node):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Lookup) -> None:
        super().__init__(name, spec)
        self._node = node
        self._catalogue = getattr(spec.nodes[node.beam or name], "catalogue", "")
        self._many = self.is_list(f"{name}.items")

    def prepare(self, job: Job) -> None:
        catalogue = job.catalogues[self._catalogue]
        rows = (self._generated if self._node.beam else self._named)(job, catalogue)
        for port, column in ({"items": catalogue.rows.items} | catalogue.rows.fields).items():
            job.give(f"{self.name}.{port}", [column[row] for row in rows], self._many)

    def _generated(self, job: Job, catalogue: Catalogue) -> list[int]:
        """Each item once, at its best id's score. An id's items keep the catalogue's order."""
        beam = str(self._node.beam)
        trie, excluded = catalogue.indexes[beam].trie, job.notes[beam].excluded
        found: dict[str, tuple[int, float]] = {}
        results = job.values[f"{beam}.nodes"], job.values[f"{beam}.scores"]
        for node, score in zip(*results, strict=True):
            for row in trie.rows_at(node):
                if len(found) == self._node.max_items:
                    break
                if row not in excluded:
                    found.setdefault(catalogue.rows.items[row], (row, score))
        job.values[f"{self.name}.scores"] = [score for _, score in found.values()]
        return [row for row, _ in found.values()]

    def _named(self, job: Job, catalogue: Catalogue) -> list[int]:
        source, rows = str(self._node.items), []
        for item in job.entries(source, self._many):
            if not (matches := catalogue.rows_of(item, source)):
                raise InvalidRequest(source, f"{reprlib.repr(item)} is not in {self._catalogue}")
            rows.append(matches[0])
        return rows


class SumNode(TensorNode):
    def __init__(self, name: str, stage: Stage, node: schema.Sum) -> None:
        super().__init__(name, stage.spec)
        self._list = next((ref for ref in node.weights if self.is_list(ref)), None)
        terms = {f"term{i}": stage.use_numbers(ref) for i, ref in enumerate(node.weights)}
        factors = torch.tensor([*node.weights.values(), node.bias], dtype=torch.float64)
        weights = stage.program.constant(factors)
        self._sums = stage.make_numbers(name)
        stage.program.call(
            name, partial(lists.weighted_sum), [self._sums], weights=weights, **terms
        )

    def collect(self, jobs: list[Job], read: Read) -> None:
        for job, row in zip(jobs, read(self._sums).tolist(), strict=True):
            if not job.error:
                sums = row[: len(job.values[self._list]) if self._list else 1]
                self.check_finite(job, all(map(math.isfinite, sums)))
                job.give(self.name, sums, self._list is not None)


class TopKNode(TensorNode):
    def __init__(self, name: str, stage: Stage, node: schema.TopK) -> None:
        super().__init__(name, stage.spec)
        self._carried = {"scores": node.scores} | node.carry
        types, count = stage.spec.types, stage.spec.types[f"{name}.scores"].bound
        numbers = {port: ref for port, ref in self._carried.items() if types[ref].item == "number"}
        scores, *others = map(stage.use_numbers, numbers.values())
        self._places = stage.program.register(torch.int64, REQUESTS, count)
        stage.program.call(
            name,
            partial(lists.top_k, count),
            [self._places, *(stage.make_numbers(f"{name}.{port}") for port in numbers)],
            scores=scores,
            **{f"carried{i}": register for i, register in enumerate(others)},
        )

    def collect(self, jobs: list[Job], read: Read) -> None:
        """Values are picked from the job's own lists, so a number keeps all its digits."""
        for job, row in zip(jobs, read(self._places).tolist(), strict=True):
            if not job.error:
                places = row[: len(job.values[self._carried["scores"]])]
                job.values[f"{self.name}.indices"] = places
                for port, ref in self._carried.items():
                    job.values[f"{self.name}.{port}"] = [job.values[ref][i] for i in places]
