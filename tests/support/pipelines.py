import math
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import strategies as st

from volery.common.pipelines.files import read_pipelines
from volery.kernels.reference import Kernels
from volery.workers import Pipeline
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.pipeline import Progress

from support.engines import options
from support.oracle import logits_of
from support.paths import ROOT

EXAMPLES = ROOT / "examples"
LABELS = [ord("y"), ord("n")]

# Every kind of node, in three stages. The tests that need compiled graphs all use this one.
EVERYTHING = """
name: everything
inputs:
  query: text
  documents: {type: texts, max_items: 6}
  priors: {type: numbers, each: documents}
  exclude: {type: texts, max_items: 9, default: []}
catalogues:
  words: words.txt
nodes:
  pairs: {kind: template, text: "Over one block of text. {query}: {documents}?", max_tokens: 200}
  score: {kind: score, prompt: pairs, labels: [y, n]}
  mean: {kind: embed, prompt: pairs, pooling: mean}
  last: {kind: embed, prompt: pairs}
  blend: {kind: sum, weights: {score: 2, priors: -1}, bias: 0.5}
  best: {kind: top_k, scores: blend, k: 3, carry: {documents: documents, score: score}}
  ask: {kind: template, text: "{query}", max_tokens: 100}
  free: {kind: beam, prompt: ask, width: 3, steps: 4}
  held: {kind: beam, prompt: ask, width: 3, steps: 9, catalogue: words, exclude: exclude}
  found: {kind: lookup, beam: held, max_items: 3}
  again: {kind: template, text: "{query} {found.items}", max_tokens: 120}
  second: {kind: score, prompt: again, labels: [y, n]}
outputs:
  scores: score
  mean: mean
  last: last
  best: best.documents
  blend: best.scores
  places: best.indices
  free: free.token_ids
  free_scores: free.scores
  items: found.items
  item_scores: found.scores
  second: second
"""
WORDS = ["owl", "owlet", "wren", "swift", "heron", "hen"]


def everything(folder):
    (folder / "words.txt").write_text("\n".join(WORDS))
    (folder / "everything.yaml").write_text(EVERYTHING)
    return folder / "everything.yaml"


def request(query="why", documents=("a", "bcd"), **more):
    priors = [i / 7 for i in range(len(documents))]
    return {"query": query, "documents": list(documents), "priors": priors} | more


TEXT = st.text("abc ", max_size=50)
REQUEST = st.builds(
    request, TEXT, st.lists(TEXT, max_size=6), exclude=st.lists(st.sampled_from(WORDS), max_size=9)
)


def write(folder, nodes, outputs, inputs=None, **top):
    inputs = inputs or {"query": "text", "documents": {"type": "texts", "max_items": 8}}
    values = {"name": "test", "inputs": inputs, "nodes": nodes, "outputs": outputs} | top
    (folder / "test.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return folder / "test.yaml"


def eager(file, model, **settings):
    return Pipeline.load(file, model, options(**settings), compiled=False)


def with_triton_kernels(file, model, precision):
    """Its graphs can be traced. They cannot run, as there is no GPU."""
    triton_kernels = pytest.importorskip("volery.kernels.gpu.kernels").TritonKernels
    (spec,) = read_pipelines([file])
    nodes = {
        name: replace(node, precision=precision) if hasattr(node, "precision") else node
        for name, node in spec.nodes.items()
    }
    model_cache = ModelCache(str(model), options(device="cpu"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("volery.workers.models.loader.select_kernels", lambda d, t, _: Kernels(d, t))
        pipeline = Pipeline(replace(spec, nodes=nodes), model_cache, emulate_fp8=True)
    kernels = model_cache.get().decoder.kernels
    kernels.__class__ = triton_kernels
    kernels.__init__(kernels.device, kernels.dtype)
    return pipeline


def run_together(pipeline, requests):
    """As one batch, which the pipeline packs into as few runs as its buffers allow."""
    jobs = [pipeline.prepare(str(i), inputs) for i, inputs in enumerate(requests)]
    assert Progress.PAUSED not in list(pipeline.execute(jobs, lambda: math.inf))
    return [job.error or pipeline.result(job) for job in jobs]


def assert_same(actual, expected, tolerance=1e-4):
    """Nested lists and dicts are equal, and their floats are close."""
    if isinstance(expected, torch.Tensor):
        expected = expected.tolist()
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list):
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same(ours, theirs, tolerance)
    else:
        assert actual == (
            pytest.approx(expected, abs=tolerance) if type(expected) is float else expected
        )


def yes_probability(model, ids, labels=LABELS):
    return logits_of(model, ids)[-1, labels].softmax(0)[0].item()


def log_probability(model, prompt, continuation):
    table = logits_of(model, [*prompt, *continuation])[len(prompt) - 1 : -1].log_softmax(-1)
    return table[range(len(continuation)), continuation].sum().item()


def data_file(name):
    """A public data set that is too large to ship."""
    folder = os.environ.get("VOLERY_TEST_DATA", ROOT.parent / "shared" / "data")
    if not (file := Path(folder) / name).exists():
        pytest.skip(f"needs {name} under $VOLERY_TEST_DATA")
    return file
