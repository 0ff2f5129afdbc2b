import contextlib
import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.common.pipelines.files import read_pipelines
from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.pipeline.inputs import check_inputs
from volery.protos.pipeline.spec import parse_pipeline
from volery.protos.pipeline.values import value_from_proto, value_to_proto

from support.junk import damaged
from support.pipelines import EVERYTHING, EXAMPLES, request

VALUES = yaml.load(EVERYTHING, yaml.BaseLoader)
SPEC = parse_pipeline(VALUES, Path("p.yaml"))


def changed(path, value):
    values = inner = copy.deepcopy(VALUES)
    *parents, last = path.split(".")
    for key in parents:
        inner = inner[key]
    inner[last] = value
    return values


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("format", "2", "format: is 2; this Volery reads format 1"),
        ("name", "../up", "name: must be"),
        ("node", {}, "node: unknown key; did you mean nodes?"),
        ("nodes.held.widht", "3", "nodes.held.widht: unknown key; did you mean width?"),
        ("nodes.held.kind", "beams", "nodes.held.kind: must be one of template"),
        ("nodes.held.width", None, "nodes.held.width: is missing"),
        ("nodes.held.width", "513", "nodes.held.width: must be from 1 to 512, not 513"),
        ("nodes.held.steps", "many", "nodes.held.steps: must be an integer"),
        ("nodes.held.length_penalty", "nan", "nodes.held.length_penalty: must be from"),
        ("nodes.ask.max_tokens", None, "nodes.ask.max_tokens: is missing"),
        ("nodes.found.max_items", None, "nodes.found.max_items: is missing"),
        ("inputs.documents.max_items", None, "inputs.documents.max_items: is missing"),
        ("nodes.ask.text", "{found.items}", "makes a cycle: "),
        (
            "nodes.blend.weights",
            {"blend": "1"},
            "nodes.blend.weights: makes a cycle: blend -> blend",
        ),
        ("nodes.ask.text", "{qeury}", "nodes.ask.text: no input or node is called qeury; did you"),
        ("nodes.ask.text", '{"a": {query}}', "nodes.ask.text: a lone {"),
        ("nodes.ask.text", {"query": ""}, "put quotes around text that starts with {"),
        ("nodes.ask.text", "{query.__class__}", "no value is called query.__class__"),
        (
            "nodes.ask.text",
            "{pairs}",
            "nodes.ask.text: takes texts, and pairs is a list of prompts",
        ),
        ("nodes.ask.text", "{documents}", "nodes.free.prompt: takes one prompt, and ask is a list"),
        ("nodes.ask.truncate", "documents", "nodes.ask.truncate: must name a placeholder"),
        ("nodes.score.prompt", "query", "nodes.score.prompt: takes prompts, and query is one text"),
        ("nodes.score.labels", ["y"], "nodes.score.labels: a probability needs two"),
        ("nodes.score.model", "other", "nodes.pairs: two models read it"),
        ("nodes.blend.weights", {"score": "1", "second": "1"}, "do not match entry by entry"),
        ("nodes.best.carry", {"x": "found.items"}, "nodes.best.carry.x: found.items does not have"),
        ("nodes.held.exclude", "free.token_ids", "nodes.held.exclude: takes items by name"),
        ("nodes.free.exclude", "exclude", "nodes.free.exclude: needs a catalogue"),
        ("nodes.held.catalogue", "word", "nodes.held.catalogue: word is not declared; did you"),
        ("nodes.found.beam", "free", "nodes.found.beam: must name a beam node that has a"),
        (
            "outputs.items",
            "found",
            "outputs.items: no value is called found; there are found.items",
        ),
        ("outputs.items", "ask", "outputs.items: a prompt cannot be an output"),
        ("inputs.spare", "text", "inputs.spare: no node or output uses it"),
        ("inputs.timeout", "number", "inputs.timeout: the name belongs to an option of the call"),
        ("inputs.priors.default", ["x"], "inputs.priors.default: must be a number"),
    ],
)
def test_a_mistake_is_refused_with_its_node_and_key(path, value, message):
    with pytest.raises(SetupError) as caught:
        parse_pipeline(changed(path, value), Path("p.yaml"))
    assert str(caught.value).startswith("p.yaml: ")
    assert message in str(caught.value)


JUNK = st.recursive(
    st.none() | st.sampled_from(["", "0", "-1", "ask", "held", "query", "{", "best.scores"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["k", None]), inner)
    ),
)


@settings(max_examples=500)
@given(damaged(VALUES, JUNK))
def test_any_change_gives_a_pipeline_or_a_clear_error(values):
    with contextlib.suppress(SetupError):
        spec = parse_pipeline(values, Path("p.yaml"))
        assert set(spec.outputs.values()) <= set(spec.types)


def test_the_order_of_nodes_does_not_matter():
    backwards = VALUES | {"nodes": dict(reversed(VALUES["nodes"].items()))}
    order = list(parse_pipeline(backwards, Path("p.yaml")).nodes)
    chain = ["ask", "held", "found", "again", "second"]
    assert [name for name in order if name in chain] == chain


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.stem)
def test_an_example_saved_on_windows_is_the_same_pipeline(tmp_path, example, encoding):
    (tmp_path / "p.yaml").write_text(example.read_text(), encoding, newline="\r\n")
    (clean,), (saved,) = read_pipelines([example]), read_pipelines([tmp_path / "p.yaml"])
    assert replace(saved, file=clean.file) == clean
    assert clean.name == example.stem


def test_two_files_may_not_share_a_name(tmp_path):
    (tmp_path / "copy.yaml").write_text((EXAMPLES / "rerank.yaml").read_text())
    with pytest.raises(SetupError, match="rerank is also the name in"):
        read_pipelines([EXAMPLES / "rerank.yaml", tmp_path / "copy.yaml"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"query": None}, "query: is missing"),
        ({"qery": "x"}, "qery: the pipeline has no such input; did you mean query?"),
        ({"query": 3}, "query: must be text or token ids"),
        ({"query": [1.5]}, "query: must be text or token ids"),
        ({"query": "\ud83e"}, "query: holds half of a surrogate pair"),
        ({"documents": "ab"}, "documents: must be a list of texts"),
        ({"documents": ["a"] * 7}, "documents: has 7 entries; the bound is 6"),
        ({"documents": [1, 2]}, r"documents\[0\]: must be text or token ids"),
        ({"priors": [1]}, "priors: has 1 entries, and documents has 2"),
        ({"priors": [1, float("nan")]}, r"priors\[1\]: must be a number"),
    ],
)
def test_a_bad_request_is_refused_by_name(change, message):
    with pytest.raises(InvalidRequest, match=message):
        check_inputs(request() | change, SPEC.inputs, SPEC.types)


@pytest.mark.parametrize(
    "value", ["", "é", 0.1, [], [1, 2], [0.5, 1], ["a"], ["a", [1], []], [[0.5]]]
)
def test_a_value_crosses_grpc_unchanged(value):
    assert value_from_proto(value_to_proto(value)) == value
    assert value_from_proto(value_to_proto(np.arange(4).reshape(2, 2))) == [[0, 1], [2, 3]]
