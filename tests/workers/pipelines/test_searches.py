"""`nearest`, `where` and catalogues' changes, against brute force."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.client.uploads import pack_files
from volery.common.pipelines.files import read_pipelines, unpack_files
from volery.protos.pipeline.messages import CatalogueFile, Stamps
from volery.workers import InvalidRequest, SetupError
from volery.workers.pipelines import item_embedder
from volery.workers.pipelines.catalogues import catalogue as catalogues

from support.encoders import saved_encoder
from support.models import BOS, EOS
from support.pipelines import assert_same, eager, log_probability, run_together, write

WHERE = "in_stock and price <= most and brand not in banned"
INPUTS = {
    "most": "number",
    "banned": {"type": "texts", "max_items": 4, "default": []},
    "seen": {"type": "texts", "max_items": 9, "default": []},
}
FIELDS = {"in_stock": "number", "price": "number", "brand": "text", "vector": "vector"}

NAME = st.text("ab", min_size=1, max_size=3)
ROW = st.fixed_dictionaries(
    {
        "in_stock": st.sampled_from([True, True, False]),
        "price": st.integers(1, 5),
        "brand": st.sampled_from("xyz"),
        "vector": st.lists(st.integers(-9, 9), min_size=3, max_size=3),
    }
)
ITEMS = st.dictionaries(NAME, ROW, min_size=1)
CHANGES = st.lists(st.tuples(ITEMS | st.just({}), st.lists(NAME, max_size=14)), max_size=3)
FILTER = st.fixed_dictionaries(
    {
        "most": st.integers(0, 6),
        "banned": st.lists(st.sampled_from("xyw"), max_size=2),
        "seen": st.lists(NAME, max_size=3),
    }
)


def as_file(items):
    lines = (json.dumps({"item": name} | row) for name, row in items.items())
    return CatalogueFile("items.jsonl", "\n".join(lines).encode())


def shop(folder, nodes, inputs, fields=FIELDS, **outputs):
    first = {"a": {"in_stock": 1, "price": 1, "brand": "x", "vector": [1, 2, 3]}}
    (folder / "items.jsonl").write_bytes(as_file(first).content)
    outputs = {"items": "found.items", "scores": "found.scores"} | outputs
    declared = {"c": {"file": "items.jsonl", "fields": fields}}
    return write(folder, nodes, outputs, inputs, catalogues=declared)


def stock(pipeline, items, changes):
    """Gives the pipeline these, and returns the items that it should then have."""
    reader = pipeline.readers["c"]
    catalogue = reader.read(as_file(items))
    for stamp, (upserts, deleted) in enumerate(changes, 1):
        file = as_file(upserts) if upserts else None
        catalogue = reader.change(catalogue, file, deleted, Stamps(0, stamp))
        items = {name: row for name, row in items.items() if name not in deleted} | upserts
    pipeline.swap("c", catalogue)
    assert catalogue.state.items == len(items)
    return items


def passing(items, most, banned, seen):
    return {
        name: x
        for name, x in items.items()
        if x["in_stock"] and x["price"] <= most and x["brand"] not in banned and name not in seen
    }


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "volery.workers.pipelines.catalogues.disk_cache.cache_folder", lambda: tmp_path
    )


@pytest.mark.parametrize("metric", ["cosine", "dot"])
def test_nearest_is_the_best_of_what_passes(tmp_path, metric):
    node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "vector", "k": 4}
    node |= {"metric": metric, "where": WHERE, "exclude": "seen"}
    file = shop(tmp_path, {"found": node}, INPUTS | {"query": "vector"}, vectors="found.vector")
    pipeline, query = eager(file, None), np.array([1.0, -0.37, 0.11])

    def similarity(vector):
        norms = max(np.linalg.norm(vector), 1e-9) * np.linalg.norm(query)
        return float(query @ vector / (norms if metric == "cosine" else 1))

    @settings(max_examples=60)
    @given(ITEMS, CHANGES, st.lists(FILTER, min_size=1, max_size=3))
    def check(items, changes, filters):
        items = stock(pipeline, items, changes)
        results = run_together(pipeline, [x | {"query": query} for x in filters])
        for result, own in zip(results, filters, strict=True):
            scores = {name: similarity(x["vector"]) for name, x in passing(items, **own).items()}
            assert_same(result["scores"], sorted(scores.values(), reverse=True)[:4])
            assert_same(result["scores"], [scores[name] for name in result["items"]])
            assert result["vectors"] == [items[name]["vector"] for name in result["items"]]
            assert len({*result["items"]}) == len(result["items"])

    check()
    with pytest.raises(InvalidRequest, match="query: has 2 numbers, and those of c have 3"):
        pipeline.run(query=[1, 2], most=1)


def test_a_small_change_leaves_the_vectors_where_they_are(tmp_path):
    node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "vector", "k": 2}
    file = shop(tmp_path, {"found": node}, {"query": "vector"}, {"vector": "vector"})
    pipeline, many = eager(file, None), {str(i): {"vector": [i, 100]} for i in range(100)}
    stock(pipeline, many, [({"7": {"vector": [1, 0]}}, ["99"]), ({"new": {"vector": [0, 1]}}, [])])
    vectors = pipeline.catalogues["c"].table.fields["vector"]
    assert (len(vectors.base.matrix), len(vectors.added.matrix)) == (100, 2)
    assert pipeline.run(query=[1, 0])["items"] == ["7", "98"]
    assert pipeline.run(query=[0, 1])["items"] == ["0", "new"]
    with pytest.raises(SetupError, match="vector has 3 numbers"):
        stock(pipeline, many, [({"7": {"vector": [1, 0, 0]}}, [])])


@pytest.mark.parametrize("ending", [[EOS], []])
def test_a_search_as_wide_as_what_passes_scores_all_of_it_and_nothing_else(tiny, tmp_path, ending):
    beam = {"kind": "beam", "prompt": "ask", "width": 5, "steps": 4, "catalogue": "c"}
    nodes = {
        "ask": {"kind": "template", "text": "go", "max_tokens": 9},
        "search": beam | {"where": WHERE, "exclude": "seen"} | ({} if ending else {"item_end": ""}),
        "found": {"kind": "lookup", "beam": "search", "max_items": 5},
    }
    pipeline = eager(shop(tmp_path, nodes, INPUTS, texts="search.text"), tiny[1])

    @functools.cache
    def score(name):
        ids = [*name.encode(), *ending]
        return log_probability(tiny[0], [BOS, *b"go"], ids) / len(ids)

    @settings(max_examples=60)
    @given(ITEMS, CHANGES, st.lists(FILTER, min_size=1, max_size=3))
    def check(items, changes, filters):
        items = stock(pipeline, items, changes)
        for result, own in zip(run_together(pipeline, filters), filters, strict=True):
            allowed = sorted(passing(items, **own), key=score, reverse=True)
            assert result["items"] == result["texts"]
            assert len({*result["items"]} & {*allowed}) == min(len(allowed), 5)
            assert_same(result["scores"], list(map(score, result["items"])))
            assert len(allowed) > 5 or result["items"] == allowed

    check()


def test_of_the_items_that_share_an_id_only_those_that_pass_are_found(tiny, tmp_path):
    (tmp_path / "c.csv").write_text("item,sid,price\na,1 2,9\nb,1 2,1\nc,1 3,9\nb,4 5,1\n")
    beam = {"kind": "beam", "prompt": "ask", "width": 2, "steps": 2, "catalogue": "c"}
    nodes = {
        "ask": {"kind": "template", "text": "go", "max_tokens": 9},
        "search": beam | {"where": "price < most"},
        "found": {"kind": "lookup", "beam": "search", "max_items": 5},
    }
    declared = {"c": {"file": "c.csv", "semantic_id": "sid", "fields": {"price": "number"}}}
    outputs = {"items": "found.items", "ids": "search.token_ids"}
    file = write(tmp_path, nodes, outputs, {"most": "number"}, catalogues=declared)
    result = eager(file, tiny[1]).run(most=5)
    assert (result["items"], sorted(result["ids"])) == (["b"], [[1, 2], [4, 5]])


@pytest.fixture
def by_meaning(tmp_path):
    model, tokenizer = saved_encoder(tmp_path / "model", "bert")
    nodes = {
        "ask": {"kind": "template", "text": "{query}", "max_tokens": 30},
        "meaning": {"kind": "embed", "prompt": "ask"},
        "found": {"kind": "nearest", "catalogue": "c", "vector": "meaning", "k": 9},
        "cheap": {"kind": "sum", "weights": {"found.scores": 1, "found.price": -1}},
    }
    nodes["found"]["text"] = "{item} for {price}"
    file = shop(tmp_path, nodes, {"query": "text"}, {"price": "number"}, cheap="cheap")
    (tmp_path / "items.jsonl").write_bytes(as_file({x: {"price": 2} for x in "abc"}).content)

    @torch.no_grad()
    def embed(text):
        vector = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        return vector / vector.norm()

    return lambda: eager(file, tmp_path / "model"), embed


def test_items_are_embedded_by_the_querys_model(by_meaning):
    load, embed = by_meaning
    result = load().run(query="owl")
    scores = {x: (embed("owl") @ embed(f"{x} for 2")).item() for x in "abc"}
    assert result["items"] == sorted(scores, key=scores.get, reverse=True)
    assert_same(result["cheap"], [scores[x] - 2 for x in result["items"]])


def test_a_load_does_only_the_work_that_the_cache_lacks(by_meaning, tmp_path, monkeypatch):
    work = []

    def noting(module, name, note):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args: (work.append(note(args)), real(*args))[1])

    def done():
        work.clear()
        return by_meaning[0]().run(query="owl"), work.copy()

    noting(catalogues, "parse_catalogue", lambda _: "parse")
    noting(item_embedder, "_embed_texts", lambda args: args[1])
    first, cold = done()
    assert cold == ["parse", ["a for 2", "b for 2", "c for 2"]]
    assert done() == (first, [])

    for file in tmp_path.glob("catalogues/*/*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert done() == (first, ["parse"])
    (tmp_path / "items.jsonl").write_bytes(as_file({"a": {"price": 2}, "b": {"price": 3}}).content)
    assert done()[1] == ["parse", ["b for 3"]]
    saved_encoder(tmp_path / "model", "bert", initializer_range=0.1)
    assert done()[1] == ["parse", ["a for 2", "b for 3"]]

    shutil.rmtree(tmp_path / "catalogues")
    (tmp_path / "catalogues").write_text("a file, where no folder can be made")
    assert len(done()[0]["items"]) == 2


def test_vectors_may_come_from_a_file_of_their_own(tmp_path):
    node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "v", "k": 9}
    file = shop(
        tmp_path, {"found": node}, {"query": "vector"}, {"v": {"type": "vector", "file": "v.npy"}}
    )
    (tmp_path / "items.jsonl").write_text('"a"\n"a"\n\n"b"\n')
    np.save(tmp_path / "v.npy", np.array([[1, 0], [9, 9], [0, 1]], np.float16))
    assert eager(file, None).run(query=[0, 2]) == {"items": ["b", "a"], "scores": [1, 0]}
    np.save(tmp_path / "v.npy", np.eye(2))
    with pytest.raises(SetupError, match=r"v.npy holds float64 \(2, 2\); .* needs 3 rows"):
        eager(file, None)


def test_a_deployed_file_of_vectors_is_cached_by_its_content(tmp_path):
    node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "v", "k": 9}
    fields = {"v": {"type": "vector", "file": "v.npy"}}
    (spec,) = read_pipelines([shop(tmp_path, {"found": node}, {"query": "vector"}, fields)])
    for number, vector in enumerate([[1, 0], [1, 0], [0, 1]]):
        np.save(tmp_path / "v.npy", [vector])
        (copies := tmp_path / str(number)).mkdir()
        deployed = unpack_files(spec, pack_files(tmp_path, spec.files()), copies)
        catalogue = catalogues.CatalogueReader(deployed, "c", {}, torch.device("cpu")).read()
        assert catalogue.table.cells("v", [0]) == [vector]
    assert len(list(tmp_path.glob("catalogues/*/*.safetensors"))) == 2


def test_nearest_gives_an_item_with_several_ids_once(tmp_path):
    (tmp_path / "c.csv").write_text(
        "item,sid,price,v\na,1,9,1 0\na,2,1,1 0\na,3,1,1 0\nb,4,1,1 1\n"
    )
    node = {"kind": "nearest", "catalogue": "c", "vector": "query", "field": "v", "k": 2}
    declared = {"file": "c.csv", "semantic_id": "sid", "fields": {"price": "number", "v": "vector"}}
    outputs = {"items": "it.items", "prices": "it.price"}
    for keys, prices in [({}, [9, 1]), ({"where": "price < 5"}, [1, 1])]:
        nodes, inputs = {"it": node | keys}, {"query": "vector"}
        file = write(tmp_path, nodes, outputs, inputs, catalogues={"c": declared})
        assert eager(file, None).run(query=[1, 0]) == {"items": ["a", "b"], "prices": prices}
