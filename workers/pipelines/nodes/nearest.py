"""The `nearest` node: the catalogue's items whose vectors are closest to a request's."""

import math
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.protos.api.errors import InvalidRequest
from volery.protos.pipeline import schema
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.catalogues.vectors import Vectors
from volery.workers.pipelines.graphs.nearest import nearest
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Results, Stage, TensorNode
from volery.workers.pipelines.nodes.searching import allowed_rows, give_rows
from volery.workers.pipelines.runtime.program import Register, Size

_WIDTH = Size("width", 384, most=schema.MAX_DIMENSIONS)


class _Query(NamedTuple):
    vector: list[float]
    allowed: NDArray[np.bool_]  # by place


class NearestNode(TensorNode):
    def __init__(self, name: str, stage: Stage, node: schema.Nearest) -> None:
        super().__init__(name, stage.spec)
        self._node, self._catalogue, program = node, str(node.catalogue), stage.program
        floats = partial(program.register, torch.float32)
        self._inputs = {"queries": floats(REQUESTS, _WIDTH)}
        for segment, typical in (("base", 100_000), ("added", 100)):
            rows = Size(f"{segment}_rows", typical, most=2**30)
            self._inputs[segment] = floats(rows, _WIDTH)
            self._inputs[f"{segment}_inverse_norms"] = floats(rows)
            self._inputs[f"{segment}_allowed"] = program.register(torch.bool, REQUESTS, rows)
        self._scores = floats(REQUESTS, node.k)
        self._places = program.register(torch.int64, REQUESTS, node.k)
        search = partial(nearest, node.k, node.metric == "cosine")
        program.call(name, search, [self._scores, self._places], **self._inputs)

    def vectors(self, catalogue: Catalogue) -> Vectors:
        if not self._node.field:
            return catalogue.indexes[self.name]
        column = catalogue.table.fields[self._node.field]
        assert isinstance(column, Vectors)
        return column

    def prepare(self, job: Job) -> None:
        catalogue, query = job.catalogues[self._catalogue], job.values[self._node.vector]
        vectors = self.vectors(catalogue)
        if len(query) != vectors.width:
            sizes = f"{len(query)} numbers, and those of {self._catalogue} have {vectors.width}"
            raise InvalidRequest(self._node.vector, f"has {sizes}")
        if max(map(abs, query)) > 1e15:
            raise InvalidRequest(self._node.vector, "holds a number beyond 1e15")
        allowed = catalogue.table.first_of_each_item(allowed_rows(self, self._node, job))
        job.notes[self.name] = _Query(query, vectors.by_place(allowed))

    def sample(self, job: Job) -> None:
        vectors = self.vectors(job.catalogues[self._catalogue])
        job.notes[self.name] = _Query([1.0] * vectors.width, vectors.by_place(None))

    def resident(self, catalogues: Mapping[str, Catalogue]) -> dict[Register, Tensor]:
        vectors, found = self.vectors(catalogues[self._catalogue]), {}
        for name, segment in (("base", vectors.base), ("added", vectors.added)):
            found[self._inputs[name]] = segment.matrix
            found[self._inputs[f"{name}_inverse_norms"]] = segment.inverse_norms
        return found

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        queries, allowed = map(np.array, zip(*(job.notes[self.name] for job in jobs), strict=True))
        size = len(self.vectors(jobs[0].catalogues[self._catalogue]).base.matrix)
        return {
            self._inputs["queries"]: queries,
            self._inputs["base_allowed"]: allowed[:, :size],
            self._inputs["added_allowed"]: allowed[:, size:],
        }

    def results(self, jobs: list[Job]) -> dict[Register, int]:
        return dict.fromkeys((self._scores, self._places), len(jobs))

    def collect(self, jobs: list[Job], results: Results) -> None:
        """Of the items that are returned, equal scores keep the catalogue's order."""
        columns = results[self._scores].tolist(), results[self._places].tolist()
        for job, scores, places in zip(jobs, *columns, strict=True):
            catalogue = job.catalogues[self._catalogue]
            best = sorted((-x, at) for x, at in zip(scores, places, strict=True) if x > -math.inf)
            rows = self.vectors(catalogue).places.searchsorted([at for _, at in best]).tolist()
            job.values[f"{self.name}.scores"] = [-x for x, _ in best]
            give_rows(self, job, catalogue.table, rows)
