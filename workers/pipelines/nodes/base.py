"""What a pipeline asks of its nodes, and what it gives them to work with."""

import math
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from volery.protos.api.errors import GenerationFailed, InvalidRequest
from volery.protos.pipeline.fields import Fault, convert
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.devices import upload_together
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.evaluate import Value, as_value
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.runtime.program import Program, Register, Size

REQUESTS = Size("requests", 3, most=256)

Feed = dict[Register, ArrayLike | Tensor]  # a tensor is taken as it is, and the rest is uploaded
Results = Mapping[Register, Tensor]


class Node:
    """A node that works on text and lists, in Python, one request at a time."""

    def __init__(self, name: str, spec: PipelineSpec) -> None:
        self.name = name
        self.spec = spec

    def prepare(self, job: Job) -> None:
        """May run on any thread. Raises InvalidRequest, or GenerationFailed."""

    def is_list(self, ref: str) -> bool:
        return self.spec.types[ref].axis is not None

    def setting(self, job: Job, key: str) -> Any:
        """One of the node's keys, which its `per_request` may take from the job."""
        node: Any = self.spec.nodes[self.name]
        if (ref := node.per_request.get(key)) not in job.values:  # a sample has no inputs
            return getattr(node, key)
        if isinstance(value := job.values[ref], float) and value.is_integer():
            value = int(value)
        kind = node.__dataclass_fields__[key].type
        try:
            return bool(value) if kind is bool else convert(kind, value, "")
        except Fault as fault:
            raise InvalidRequest(ref, str(fault)) from None

    def entries(self, job: Job, ref: str) -> list[Any]:
        """A value as a list, for a node that cannot read token ids."""
        entries = job.entries(ref, self.is_list(ref))
        if self.spec.types[ref].item == "text" and not all(isinstance(x, str) for x in entries):
            raise InvalidRequest(ref, f"must name items by text, not by token ids, for {self.name}")
        return entries

    def columns(self, job: Job, refs: Iterable[str]) -> dict[str, Value]:
        """For an expression."""
        return {x: as_value(self.entries(job, x), self.spec.types[x].item == "text") for x in refs}


class TensorNode(Node):
    """A node that writes its calls into a stage's program when it is made."""

    buffer_bytes = 0  # held from load on
    scratch_bytes = 0  # a bound on what a run takes besides

    def tokens(self, job: Job) -> int:
        """What a prepared job counts against the stage's `pack_tokens`."""
        return 0

    def work(self, jobs: list[Job]) -> int:
        """The tokens of a prefill that would take a GPU about as long as its calls can."""
        return sum(map(self.tokens, jobs))

    def sample(self, job: Job) -> None:
        """Prepare a job that has no inputs, with made-up ones that are within any bounds."""

    def resident(self, catalogues: Mapping[str, Catalogue]) -> dict[Register, Tensor]:
        """The inputs that stay on the device for as long as the catalogues do."""
        return {}

    def sizes(self, catalogues: Mapping[str, Catalogue]) -> dict[Size, int]:
        """Those of its spans' inputs that depend on the catalogues."""
        return {}

    @abstractmethod
    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        """The other inputs. If `padded`, they have one of its spans' shapes where one fits."""

    @abstractmethod
    def results(self, jobs: list[Job]) -> dict[Register, int]:
        """How many rows of which registers `collect` needs."""

    @abstractmethod
    def collect(self, jobs: list[Job], results: Results) -> None:
        """Give each job its values, after the run."""

    def check_finite(self, job: Job, finite: bool) -> None:
        if not finite:
            job.error = GenerationFailed(f"node {self.name}: its scores are NaN or infinite")


@dataclass
class Stage:
    """Some nodes' work on the host, and then their calls as one program."""

    spec: PipelineSpec
    program: Program
    pack_tokens: int  # requests share a run while together they stay within this
    kv_dtype: torch.dtype | None = None  # None is that of the arithmetic
    nodes: list[Node] = field(default_factory=list)
    _numbers: dict[str, Register] = field(default_factory=dict)
    _imported: list[str] = field(default_factory=list)

    @property
    def tensor_nodes(self) -> list[TensorNode]:
        return [node for node in self.nodes if isinstance(node, TensorNode)]

    def has(self, ref: str) -> bool:
        """Whether these numbers are in a register."""
        return ref in self._numbers

    def make_numbers(self, ref: str) -> Register:
        bound = self.spec.types[ref].bound
        self._numbers[ref] = self.program.register(torch.float64, REQUESTS, bound)
        return self._numbers[ref]

    def use_numbers(self, ref: str) -> Register:
        """Those that no node of this stage makes come from the jobs."""
        if ref not in self._numbers:
            self._imported.append(ref)
            self.make_numbers(ref)
        return self._numbers[ref]

    def prepare(self, job: Job) -> None:
        for node in self.nodes:
            start = time.perf_counter()
            node.prepare(job)
            job.ends[node.name] = end = time.perf_counter()
            job.seconds[node.name] = end - start

    def first_batch(self, jobs: list[Job]) -> list[Job]:
        """The longest run of prepared jobs, from the first on, that the buffers are sized for."""
        nodes, jobs = self.tensor_nodes, jobs[: self.spec.max_batch]
        totals = [0] * len(nodes)
        for count, job in enumerate(jobs):
            totals = [total + node.tokens(job) for total, node in zip(totals, nodes, strict=True)]
            fits = max(totals, default=0) <= self.pack_tokens
            if count and not (fits and job.catalogues is jobs[0].catalogues):
                return jobs[:count]
        return jobs

    def samples(self, catalogues: Mapping[str, Catalogue]) -> list[Job]:
        """A small batch that is ready for this stage, whatever the stages before it would give."""
        jobs = [Job("", None, {}, catalogues) for _ in range(2)]
        for job in jobs:
            for ref in self._imported:
                _, axis, bound = self.spec.types[ref]
                job.give(ref, [0.25, 0.5][:bound], axis is not None)
            for node in self.tensor_nodes:
                node.sample(job)
        return self.first_batch(jobs)

    def resident(self, catalogues: Mapping[str, Catalogue]) -> dict[Register, Tensor]:
        return {r: x for node in self.tensor_nodes for r, x in node.resident(catalogues).items()}

    def feed(self, jobs: list[Job], padded: bool = False) -> dict[Register, Tensor]:
        """The program's inputs. Jobs share a run only if they share their catalogues."""
        feed = {r: x for node in self.tensor_nodes for r, x in node.feed(jobs, padded).items()}
        for ref in self._imported:
            _, axis, bound = self.spec.types[ref]
            rows = [job.entries(ref, axis is not None) for job in jobs]
            feed[self._numbers[ref]] = as_table(rows, math.nan, bound)
        inputs = {r: x for r, x in feed.items() if isinstance(x, Tensor)}
        rest = [register for register in feed if register not in inputs]
        arrays = [torch.as_tensor(feed[r], dtype=r.layout.dtype).numpy() for r in rest]
        inputs |= zip(rest, upload_together(arrays, self.program.device), strict=True)
        return inputs | self.resident(jobs[0].catalogues)


def as_table(
    rows: Iterable[list[float] | list[int]], filler: float, width: int = 1
) -> NDArray[Any]:
    """At least `width` wide, as a graph takes no empty dimension."""
    rows = list(rows)
    table = np.full((len(rows), max(width, *map(len, rows))), filler)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return table


def extended(column: NDArray[Any], rows: int, filler: int | None = None) -> NDArray[Any]:
    """With so many rows. The new ones hold `filler`, or else repeat the last."""
    result = np.empty((rows, *column.shape[1:]), column.dtype)
    result[: len(column)] = column
    result[len(column) :] = column[-1] if filler is None else filler
    return result
