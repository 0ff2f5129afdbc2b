"""Two encoders through a cluster's HTTP routes, beside sentence-transformers and any OpenVINO."""

import base64
import json
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from volery.bench.baselines.on_encoders import Modes, library_modes, openvino_modes
from volery.bench.harness.child import served
from volery.bench.harness.machine import describe_machine
from volery.bench.harness.race import race
from volery.common.userfiles import read_json
from volery.protos.api.errors import SetupError

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"


def run(
    names: Sequence[str], xquad: Path, scale: float, rounds: int, quantization: str | None
) -> dict[str, Any]:
    try:
        paragraphs = [x for article in read_json(xquad)["data"] for x in article["paragraphs"]]
        texts, question = [x["context"] for x in paragraphs], paragraphs[0]["qas"][0]["question"]
    except (LookupError, TypeError):
        raise SetupError(f"{xquad} is not in SQuAD's form") from None
    parts, settings = {}, {"model": EMBEDDER, "reranker": RERANKER, "compile": "wait"}
    worker = {"workers": 1, "device": "cpu", "quantization": quantization}
    with served(settings | worker | {"dashboard": False}) as child:
        for name in names:
            query = question if name == "rerank" else None
            own = texts[: max(round(scale * (100 if query else 240)), 1)]
            library, modes = library_modes(RERANKER if query else EMBEDDER, own, query)
            if find_spec("openvino"):
                modes |= openvino_modes(library, own, query, bool(quantization))
            ours: Modes = {"volery": partial(_ask, child.http_port, own, query)}
            parts[name] = _compare(name, ours | modes, rounds)
    return {"machine": describe_machine(torch.device("cpu")), "encoders": parts}


def _compare(name: str, modes: Modes, rounds: int) -> dict[str, Any]:
    """The runs that warm them up also show how far their results are from Volery's."""
    results = {key: run() for key, run in modes.items()}

    def timed(run: Callable[[], NDArray[Any]]) -> list[int]:
        return [len(run())]

    rows = race(name, lambda _: {key: partial(timed, run) for key, run in modes.items()}, rounds)
    for row in rows:
        row["difference"] = float(np.abs(results[row["contender"]] - results["volery"]).max())
        del row["agreement"]
    return {"rows": rows}


def _ask(port: int, texts: list[str], query: str | None) -> NDArray[Any]:
    body: dict[str, Any] = {"input": texts, "truncate": True, "encoding_format": "base64"}
    if query:
        body = {"query": query, "documents": texts, "return_documents": False}
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        path = "/v1/rerank" if query else "/v1/embeddings"
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        reply = json.load(connection.getresponse())
    if query:
        return np.array(
            [x["relevance_score"] for x in sorted(reply["results"], key=lambda x: x["index"])]
        )
    return np.array([np.frombuffer(base64.b64decode(x["embedding"]), "<f4") for x in reply["data"]])
