"""The nodes that work on lists: `lookup`, `sum` and `top_k`."""

import math
import reprlib
from functools import partial

import numpy as np
import torch

from volery.protos.api.errors import InvalidRequest
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.graphs import lists
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Node, Results, Stage, TensorNode
from volery.workers.pipelines.nodes.searching import give_rows
from volery.workers.pipelines.runtime.program import Register, Size

_ENTRIES = Size("entries", 6)


class LookupNode(Node):
    def __init__(self, name: str, spec: PipelineSpec, node: schema.Lookup) -> None:
        super().__init__(name, spec)
        self._node = node
        self._catalogue = getattr(spec.nodes[node.beam or name], "catalogue", "")

    def prepare(self, job: Job) -> None:
        catalogue = job.catalogues[self._catalogue]
        rows = (self._generated if self._node.beam else self._named)(job, catalogue)
        give_rows(self, job, catalogue.table, rows)

    def _generated(self, job: Job, catalogue: Catalogue) -> list[int]:
        """Each item once, at its best id's score. An id's items keep the catalogue's order."""
        beam = str(self._node.beam)
        trie, allowed = catalogue.indexes[beam], job.notes[beam].allowed
        found: dict[str, tuple[int, float]] = {}
        results = job.values[f"{beam}.nodes"], job.values[f"{beam}.scores"]
        for node, score in zip(*results, strict=True):
            for row in trie.rows_at(node):
                if len(found) == self._node.max_items:
                    break
                if allowed is None or allowed[row]:
                    found.setdefault(catalogue.table.items.values[row], (row, score))
        job.values[f"{self.name}.scores"] = [score for _, score in found.values()]
        return [row for row, _ in found.values()]

    def _named(self, job: Job, catalogue: Catalogue) -> list[int]:
        items = self.entries(job, source := str(self._node.items))
        if None in (rows := catalogue.table.first_rows(items)):
            unknown = reprlib.repr(items[rows.index(None)])
            raise InvalidRequest(source, f"{unknown} is not in {self._catalogue}")
        return [row for row in rows if row is not None]


class SumNode(TensorNode):
    def __init__(self, name: str, stage: Stage, node: schema.Sum) -> None:
        super().__init__(name, stage.spec)
        self._list = next((ref for ref in node.weights if self.is_list(ref)), None)
        program, self._bias = stage.program, node.bias
        self._bound = stage.spec.types[name].bound
        terms = {ref: stage.use_numbers(ref) for ref in node.weights}
        self._sums = stage.make_numbers(name)
        # A list gives each entry its own number, and a single number goes to all.
        self._own = program.register(torch.int64, REQUESTS, _ENTRIES)
        self._first = program.register(torch.int64, REQUESTS, _ENTRIES)
        for ref, weight in node.weights.items():
            program.call(
                name,
                partial(lists.add_term),
                [self._sums],
                total=self._sums.seen_as(REQUESTS, _ENTRIES),
                term=_of_any_size(terms[ref], "term"),
                places=self._own if self.is_list(ref) else self._first,
                weight=program.constant(torch.tensor([weight], dtype=torch.float64)),
            )

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        own = np.tile(np.arange(self._bound), (len(jobs), 1))
        return {self._sums: np.full(own.shape, self._bias), self._own: own, self._first: 0 * own}

    def results(self, jobs: list[Job]) -> dict[Register, int]:
        return {self._sums: len(jobs)}

    def collect(self, jobs: list[Job], results: Results) -> None:
        for job, row in zip(jobs, results[self._sums].tolist(), strict=True):
            if not job.error:
                sums = row[: len(job.values[self._list]) if self._list else 1]
                self.check_finite(job, all(map(math.isfinite, sums)))
                job.give(self.name, sums, self._list is not None)


class TopKNode(TensorNode):
    def __init__(self, name: str, stage: Stage, node: schema.TopK) -> None:
        super().__init__(name, stage.spec)
        self._carried = {"scores": node.scores} | node.carry
        program, types = stage.program, stage.spec.types
        self._count = types[f"{name}.scores"].bound
        self._ranks = program.register(torch.int64, REQUESTS, _ENTRIES)
        self._places = program.register(torch.int64, REQUESTS, _ENTRIES)
        for port, ref in self._carried.items():
            if types[ref].item == "number":
                program.call(
                    name,
                    partial(lists.top_k),
                    [self._places, stage.make_numbers(f"{name}.{port}")],
                    scores=_of_any_size(stage.use_numbers(node.scores), "scores"),
                    ranks=self._ranks,
                    carried=_of_any_size(stage.use_numbers(ref), "carried"),
                )

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        return {self._ranks: np.tile(np.arange(self._count), (len(jobs), 1))}

    def results(self, jobs: list[Job]) -> dict[Register, int]:
        return {self._places: len(jobs)}

    def collect(self, jobs: list[Job], results: Results) -> None:
        """Values are picked from the job's own lists, so a number keeps all its digits."""
        for job, row in zip(jobs, results[self._places].tolist(), strict=True):
            if not job.error:
                places = row[: len(job.values[self._carried["scores"]])]
                job.values[f"{self.name}.indices"] = places
                for port, ref in self._carried.items():
                    job.values[f"{self.name}.{port}"] = [job.values[ref][i] for i in places]


def _of_any_size(numbers: Register, name: str) -> Register:
    return numbers.seen_as(REQUESTS._replace(name=f"{name}_rows"), Size(f"{name}_entries", 7))
