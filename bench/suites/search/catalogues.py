"""What a large catalogue costs: its loads and a filter with no cluster, and upserts through one."""

import json
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from volery.bench.harness.child import served
from volery.bench.harness.race import race
from volery.client import Client
from volery.common.hub import SMALL_MODEL
from volery.common.pipelines.files import read_pipelines
from volery.workers.models.cache import ModelCache
from volery.workers.options import EngineOptions
from volery.workers.pipelines.pipeline import Pipeline

_ITEMS, _WIDTH, _UPSERTED = 1_000_000, 384, 100
_WHERE = "in_stock == 1 and price <= max_price and brand != 'brand 7'"


class _Shop:
    """Random items, so that no cache has them. A name is four of the model's words."""

    def __init__(self, kind: str, folder: Path, models: ModelCache) -> None:
        self._kind, self._folder, self._draws = kind, folder, np.random.default_rng()
        tokens = (x.decode(errors="ignore") for x in models.get().vocabulary.pieces[:16_000])
        self._words = np.array([x[1:] for x in tokens if re.fullmatch(" [a-z]{3,}", x)])

    def columns(self, count: int) -> dict[str, Any]:
        draws = self._draws
        return {
            "item": list(map(" ".join, draws.choice(self._words, (count, 4)).tolist())),
            "in_stock": draws.random(count) < 0.8,
            "price": draws.integers(100, 10_000, count) / 100,
            "brand": [f"brand {x}" for x in draws.integers(0, 100, count)],
        }

    def vectors(self, count: int) -> Any:
        return self._draws.standard_normal((count, _WIDTH), np.float32)

    def write_catalogue(self, count: int) -> None:
        parquet.write_table(pyarrow.table(self.columns(count)), self._folder / "items.parquet")
        if self._kind == "nearest":
            np.save(self._folder / "vectors.npy", self.vectors(count))

    def write_pipeline(self, where: str | None) -> Path:
        fields: dict[str, Any] = {"in_stock": "number", "price": "number", "brand": "text"}
        search = {"kind": self._kind, "catalogue": "items", "where": where}
        nodes: dict[str, Any] = {
            "ask": {"kind": "template", "text": "{query}", "max_tokens": 128},
            "search": search | {"prompt": "ask", "width": 16, "steps": 10},
            "found": {"kind": "lookup", "beam": "search", "max_items": 16},
        }
        if self._kind == "nearest":
            fields["vector"] = {"type": "vector", "file": "vectors.npy"}
            nodes = {"found": search | {"vector": "query", "field": "vector", "k": 100}}
        values = {
            "name": "shop",
            "inputs": {
                "query": "vector" if self._kind == "nearest" else "text",
                "max_price": "number",
            },
            "catalogues": {"items": {"file": "items.parquet", "fields": fields}},
            "nodes": nodes,
            "outputs": {"items": "found.items", "max_price": "max_price"},
        }
        (file := self._folder / "shop.yaml").write_text(json.dumps(values))
        return file

    def request(self) -> dict[str, Any]:
        if self._kind == "nearest":
            return {"query": self.vectors(1)[0].tolist(), "max_price": 50}
        return {"query": " ".join(self._draws.choice(self._words, 120)), "max_price": 50}


def run(kind: str, scale: float, rounds: int) -> dict[str, Any]:
    models, count = ModelCache(SMALL_MODEL, EngineOptions()), max(round(_ITEMS * scale), 200)
    with tempfile.TemporaryDirectory() as name:
        (shop := _Shop(kind, Path(name), models)).write_catalogue(count)
        seconds, forms = {}, {}
        for load, form, where in (("cold", "search", None), ("warm", "filtered search", _WHERE)):
            (spec,) = read_pipelines([file := shop.write_pipeline(where)])
            start = time.perf_counter()
            forms[form] = Pipeline(spec, models)
            seconds[f"{load} load"] = time.perf_counter() - start
        for pipeline in forms.values():
            pipeline.forms.start_build(background=False)
            pipeline.forms.finish_chores()

        def entrants(_: int) -> dict[str, Callable[[], list[int]]]:
            requests = [shop.request() for _ in range(5)]
            return {name: partial(_search, x, requests) for name, x in forms.items()}

        rows = race(kind, entrants, 3 * rounds)
        seconds |= {row["contender"]: row["seconds"] / 5 for row in rows}
        forms.clear()
        seconds["upsert, then search"] = statistics.median(_upserts(shop, kind, file, rounds))
    return {"items": count, "seconds": seconds, "filter_ratio": rows[1]["ratio"]}


def _search(pipeline: Pipeline, requests: list[dict[str, Any]]) -> list[int]:
    return [len(pipeline.run(**request)["items"]) for request in requests]


def _upserts(shop: _Shop, kind: str, file: Path, rounds: int) -> list[float]:
    """From the sending of each, until a search has been answered from the new version."""
    settings = {"model": SMALL_MODEL, "workers": 1, "pipelines_only": True, "pipelines": str(file)}
    seconds = []
    with served(settings | {"dashboard": False}) as child, Client(child.address) as client:
        for _ in range(rounds):
            columns = shop.columns(_UPSERTED)
            columns |= {"vector": shop.vectors(_UPSERTED)} if kind == "nearest" else {}
            rows = [{name: x[i] for name, x in columns.items()} for i in range(_UPSERTED)]
            start = time.perf_counter()
            version = client.upsert_items("shop", rows).version
            if client.run("shop", **shop.request()).catalogues["items"] != version:
                raise RuntimeError("a search was answered from the version before")
            seconds.append(time.perf_counter() - start)
    return seconds
