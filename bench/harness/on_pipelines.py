"""Runs the bounded workloads as pipelines."""

import math
import time
from collections import deque
from pathlib import Path
from typing import Any

from volery.bench.workloads.synthetic import LABELS, BeamSearch, CatalogueSearch, Ranking
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline
from volery.workers.pipelines.pipeline import Pipeline
from volery.workers.pipelines.queue import PipelineQueue

Bounded = Ranking | BeamSearch


def pipeline_file(work: Bounded, precision: str = "full") -> dict[str, Any]:
    """The template has no fixed text, so nothing is computed before a request comes."""
    inputs: dict[str, Any] = {"query": "text"}
    node: dict[str, Any]
    if isinstance(work, Ranking):
        inputs["documents"] = {"type": "texts", "max_items": len(work.candidates)}
        length, port = len(work.prefix) + max(map(len, work.candidates)), "label"
        total = len(work.prefix) + sum(map(len, work.candidates))
        node = {"kind": "score", "label_ids": list(LABELS)}
    else:
        length = total = len(work.prompt)
        node = {"kind": "beam", "width": work.width, "steps": work.steps, "ignore_eos": True}
        port = "token_ids"
    template = {"kind": "template", "text": "".join(f"{{{name}}}" for name in inputs)}
    bounds = {"max_tokens": length, "max_total_tokens": total, "add_special_tokens": False}
    return {
        "name": type(work).__name__,
        "precision": precision,
        "inputs": inputs,
        "nodes": {"prompt": template | bounds, "model": node | {"prompt": "prompt"}},
        "outputs": {"result": f"model.{port}"},
    }


def pipeline_spec(work: Bounded, precision: str, folder: Path) -> PipelineSpec:
    """A search's catalogue is written into `folder`."""
    file = pipeline_file(work, precision)
    if isinstance(work, CatalogueSearch):
        rows = (f"{i},{' '.join(map(str, ids))}\n" for i, ids in enumerate(work.semantic_ids))
        (folder / "items.csv").write_text("".join(["item,ids\n", *rows]))
        file["catalogues"] = {"items": {"file": "items.csv", "item": "item", "semantic_id": "ids"}}
        file["nodes"]["model"] |= {"catalogue": "items", "ignore_eos": False}
    return parse_pipeline(file, folder / "bench.yaml")


def inputs_of(work: Bounded) -> dict[str, Any]:
    if isinstance(work, Ranking):
        return {"query": work.prefix, "documents": work.candidates}
    return {"query": work.prompt}


def run(pipeline: Pipeline, work: Bounded) -> list[list[int]]:
    return tokens_of(pipeline.run(**inputs_of(work)), work)


def tokens_of(outputs: dict[str, Any], work: Bounded) -> list[list[int]]:
    result = outputs["result"]
    return [[int(label)] for label in result] if isinstance(work, Ranking) else result


def open_loop(pipeline: Pipeline, work: Bounded, arrivals: list[float]) -> list[float]:
    """A rates.Trial on a worker's own queue, which packs the requests that it finds waiting."""
    queue, due = PipelineQueue({pipeline.spec.name: pipeline}), deque(enumerate(arrivals))
    latencies, start = [], time.perf_counter()
    while due or queue:
        while due and due[0][1] <= time.perf_counter() - start:
            queue.add(pipeline.prepare(str(due.popleft()[0]), inputs_of(work)))
        for job in queue.advance(math.inf) if queue else ():
            if job.error:
                raise job.error
            latencies.append(time.perf_counter() - start - arrivals[int(job.id)])
    return latencies


def items(work: Bounded) -> int:
    return len(work.candidates) if isinstance(work, Ranking) else work.width
