"""Free search against transformers', and catalogue search against scoring every item."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import GenerationConfig

from volery.protos.pipeline.messages import CatalogueFile
from volery.workers import GenerationFailed, InvalidRequest, SetupError
from volery.workers.pipelines.catalogues.trie import Sequences, Trie

from support.engines import ids
from support.models import BOS, EOS, FAMILIES, IN_PIPELINES, random_model, save, scripted_model
from support.oracle import logits_of
from support.pipelines import assert_same, eager, log_probability, run_together, write

ASK = {"kind": "template", "text": "{query}", "max_tokens": 301, "add_special_tokens": False}
FREE = {"ids": "it.token_ids", "scores": "it.scores"}


def free_search(folder, model, **node):
    nodes = {"ask": ASK, "it": {"kind": "beam", "prompt": "ask"} | node}
    return eager(write(folder, nodes, FREE, {"query": "text"}), model)


def catalogue_search(folder, model, file, content, columns=None, max_items=99, **node):
    (folder / file).write_text(content)
    beam = {"kind": "beam", "prompt": "ask", "catalogue": "c", "exclude": "exclude", "steps": 8}
    found = {"kind": "lookup", "beam": "it", "max_items": max_items}
    inputs = {"query": "text", "exclude": {"type": "texts", "max_items": 99, "default": []}}
    nodes = {"ask": ASK, "it": beam | node, "found": found}
    catalogues = {"c": {"file": file} | (columns or {})}
    outputs = {"items": "found.items", "scores": "found.scores"}
    return eager(write(folder, nodes, outputs, inputs, catalogues=catalogues), model)


def jsonl(rows):
    return "\n".join(json.dumps({"item": item, "sid": sid}) for item, sid in rows)


def searched_by_transformers(model, prompt, width, steps, length_penalty, end_ids):
    config = GenerationConfig(
        max_new_tokens=steps,
        num_beams=width,
        num_return_sequences=width,
        length_penalty=length_penalty,
        eos_token_id=end_ids,
        pad_token_id=BOS,
        return_dict_in_generate=True,
        output_scores=True,
    )
    batch = torch.tensor([prompt])
    result = model.generate(batch, config, attention_mask=torch.ones_like(batch))
    lengths = (result.beam_indices >= 0).sum(1)
    rows = [
        row[len(prompt) :][:n].tolist() for row, n in zip(result.sequences, lengths, strict=True)
    ]
    return {"ids": rows, "scores": result.sequences_scores}


@pytest.mark.parametrize(
    ("name", "width", "steps", "penalty"),
    [
        *((name, 5, 9, 0.0) for name in IN_PIPELINES),
        *(("qwen3", *x) for x in [(2, 12, 1.0), (4, 20, 0.8), (16, 6, 2.0), (3, 1, -1.0)]),
    ],
)
def test_free_search_returns_what_transformers_does(tmp_path, name, width, steps, penalty):
    end_ids = [EOS, *range(0, 256, 24)]  # many, so that beams end at different lengths
    model = random_model(**IN_PIPELINES[name], eos_token_id=end_ids)
    folder = save(model, tmp_path / "model")
    pipeline = free_search(tmp_path, folder, width=width, steps=steps, length_penalty=penalty)
    prompts, lengths = [ids(n, seed=n) for n in (1, 16, 17, 40, 3, 9)], set()
    results = run_together(pipeline, [{"query": prompt} for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert_same(result, searched_by_transformers(model, prompt, width, steps, penalty, end_ids))
        lengths |= set(map(len, result["ids"]))
    assert len(lengths) > 1 or penalty


def test_the_widest_search(tmp_path):
    model = random_model(**FAMILIES["qwen3"], vocab_size=1100)
    pipeline = free_search(tmp_path, save(model, tmp_path / "model"), width=512, steps=3)
    result, expected = (
        pipeline.run(query=[1, 2]),
        searched_by_transformers(model, [1, 2], 512, 3, 1.0, [EOS]),
    )
    assert_same(result["scores"], expected["scores"])
    assert sorted(result["ids"]) == sorted(expected["ids"])  # near ties may swap


def test_a_search_wider_than_the_vocabulary_returns_what_there_is(tiny, tmp_path):
    result = free_search(tmp_path, tiny[1], width=512, steps=1).run(query=[1])
    assert_same(
        result["scores"], logits_of(tiny[0], [1])[0].log_softmax(0).sort(descending=True)[0]
    )


@pytest.mark.parametrize("prompt_length", [3, 300])
def test_the_length_penalty_counts_the_end_token_and_not_the_prompt(tmp_path, prompt_length):
    model = scripted_model()
    steps = {1: {10: -1, 20: -1}, 10: {EOS: -1}} | {20 + i: {21 + i: -0.4} for i in range(4)}
    for token, following in (steps | {24: {EOS: -0.4}}).items():
        rest = (1 - sum(map(math.exp, following.values()))) / (320 - len(following))
        column = [following.get(i, math.log(rest)) for i in range(320)]
        model.lm_head.weight.data[:, token] = torch.tensor(column) / logits_scale(model)
    pipeline = free_search(tmp_path, save(model, tmp_path / "model"), width=2, steps=6)
    result = pipeline.run(query=[1] * prompt_length)
    assert result["ids"][0] == [20, 21, 22, 23, 24, EOS]
    assert_same(result["scores"][0], -3 / 6)


def logits_scale(model):
    return model.model.norm(torch.eye(320)[0])[0].item()


ITEMS = st.lists(st.text("abc", min_size=1, max_size=4), min_size=1, max_size=12, unique=True)


@pytest.mark.parametrize(("ending", "penalty"), [(None, 1.0), (".", 0.0), ("", 0.7)])
def test_a_search_as_wide_as_the_catalogue_is_exhaustive(tiny, tmp_path, ending, penalty):
    model, folder = tiny
    node = {"width": 12, "item_end": ending, "item_start": " ", "length_penalty": penalty}
    pipeline = catalogue_search(tmp_path, folder, "c.txt", "a", **node)

    def score(prompt, item):
        tokens = [*f" {item}".encode(), *([EOS] if ending is None else ending.encode())]
        return log_probability(model, prompt, tokens) / len(tokens) ** penalty

    @settings(max_examples=25)
    @given(ITEMS, st.lists(ITEMS | st.just([]), min_size=1, max_size=3))
    def check(items, exclusions):
        file = CatalogueFile("c.txt", "\n".join(items).encode())
        pipeline.swap("c", pipeline.readers["c"].read(file))
        requests = [{"query": ids(5 + 9 * i, i), "exclude": x} for i, x in enumerate(exclusions)]
        for inputs, result in zip(requests, run_together(pipeline, requests), strict=True):
            scores = {x: score(inputs["query"], x) for x in items if x not in inputs["exclude"]}
            best = sorted(scores, key=scores.get, reverse=True)
            assert_same(result, {"items": best, "scores": [scores[item] for item in best]})

    check()


@pytest.mark.parametrize("ending", [None, ""])
def test_a_narrow_search_wastes_no_beam_on_what_is_excluded(tiny, tmp_path, ending):
    pipeline = catalogue_search(tmp_path, tiny[1], "c.txt", "a", width=2, item_end=ending)

    @settings(max_examples=60)
    @given(ITEMS, st.data())
    def check(items, data):
        excluded = data.draw(st.lists(st.sampled_from(items), unique=True))
        file = CatalogueFile("c.txt", "\n".join(items).encode())
        pipeline.swap("c", pipeline.readers["c"].read(file))
        found = pipeline.run(query=[1], exclude=excluded)["items"]
        assert set(found) <= set(items) - set(excluded)
        assert len(set(found)) == min(2, len(items) - len(excluded))

    check()


def test_items_are_found_however_unlikely_their_first_tokens(tiny, tmp_path):
    unlikely = logits_of(tiny[0], [1])[0].argsort()[:5].tolist()
    rows = [(f"item {token}", [token, 7]) for token in unlikely]
    columns = {"semantic_id": "sid"}
    pipeline = catalogue_search(tmp_path, tiny[1], "c.jsonl", jsonl(rows), columns, width=2)
    assert set(pipeline.run(query=[1])["items"]) == {item for item, _ in rows[-2:]}


def test_one_id_may_stand_for_several_items(tiny, tmp_path):
    rows = [("a", [1, 2]), ("b", [1, 2]), ("c", [1, 2]), ("d", "<|turn|> <|bos|>"), ("a", [5, 6])]
    columns = {"semantic_id": "sid"}
    pipeline = catalogue_search(tmp_path, tiny[1], "c.jsonl", jsonl(rows), columns, width=3)
    first, second, third = (
        log_probability(tiny[0], [9], x) / 2 for x in ([1, 2], [258, 256], [5, 6])
    )
    scores = {"a": max(first, third), "b": first, "c": first, "d": second}
    for excluded in ([], ["b", "unknown"], ["a", "b", "c"]):
        best = sorted(scores.keys() - excluded, key=lambda item: (-scores[item], item))
        expected = {"items": best, "scores": [scores[item] for item in best]}
        assert_same(pipeline.run(query=[9], exclude=excluded), expected)
    short = catalogue_search(tmp_path, tiny[1], "c.jsonl", jsonl(rows[:3]), columns, 2, width=3)
    assert short.run(query=[9])["items"] == ["a", "b"]


def test_a_semantic_id_gets_its_start_and_its_ending(tiny, tmp_path):
    node = {"width": 1, "item_start": "#", "item_end": "!", "length_penalty": 0}
    pipeline = catalogue_search(
        tmp_path, tiny[1], "c.csv", "item,sid\na,12.0", {"semantic_id": "sid"}, **node
    )
    assert_same(pipeline.run(query=[1])["scores"], [log_probability(tiny[0], [1], [35, 12, 33])])


def test_an_items_text_cannot_forge_a_special_token(tiny, tmp_path):
    pipeline = catalogue_search(tmp_path, tiny[1], "c.txt", "<|eos|>", width=1, length_penalty=0)
    assert_same(
        pipeline.run(query=[1])["scores"], [log_probability(tiny[0], [1], [*b"<|eos|>", EOS])]
    )


@pytest.mark.parametrize(
    ("sid", "message"),
    [
        ([1] * 9, r"line 2: the item is 9 tokens with its ending, and the bound is 8 \(steps\)"),
        ([1, 320], "line 2: token id 320 is outside the vocabulary"),
        ("<|turn|><a_1>", "line 2: the model's tokenizer has no token <a_1>"),
        ("5-6", "line 2: sid must be token ids, or token names"),
        ([-1], "line 2: token id -1 is outside the vocabulary"),
    ],
)
def test_an_item_that_cannot_be_generated_is_refused_with_its_line(tiny, tmp_path, sid, message):
    content, columns = jsonl([("a", [1, 2]), ("b", sid), ("c", [3])]), {"semantic_id": "sid"}
    with pytest.raises(SetupError, match=message):
        catalogue_search(tmp_path, tiny[1], "c.jsonl", content, columns, width=2)


def test_a_lookup_by_name_gives_the_items_fields(tmp_path):
    (tmp_path / "c.csv").write_text("item,author,stars\nEmma,Austen,4.1\nKim,Kipling,3.7\n")
    catalogues = {"c": {"file": "c.csv", "fields": {"author": "text", "stars": "number"}}}
    nodes = {"it": {"kind": "lookup", "catalogue": "c", "items": "names"}}
    inputs, outputs = (
        {"names": {"type": "texts", "max_items": 3}},
        {"by": "it.author", "stars": "it.stars"},
    )
    pipeline = eager(write(tmp_path, nodes, outputs, inputs, catalogues=catalogues), None)
    assert pipeline.run(names=["Kim", "Emma"]) == {"by": ["Kipling", "Austen"], "stars": [3.7, 4.1]}
    with pytest.raises(InvalidRequest, match="names: 'Dune' is not in c"):
        pipeline.run(names=["Dune"])


def test_a_search_with_nan_scores_fails_alone(tmp_path):
    model = random_model(**FAMILIES["qwen2"])
    model.model.embed_tokens.weight.data[33] = torch.nan
    pipeline = catalogue_search(
        tmp_path, save(model, tmp_path / "model"), "c.txt", "ab\ncd", width=2
    )
    good, failure = run_together(pipeline, [{"query": [1]}, {"query": [33]}])
    assert isinstance(failure, GenerationFailed)
    assert_same(good, pipeline.run(query=[1]))
    assert sorted(good["items"]) == ["ab", "cd"]


def test_a_trie_of_a_million_items_holds_each_of_them():
    draws = np.random.default_rng(0)
    lengths = draws.integers(1, 7, 10**6, dtype=np.int32)
    tokens = draws.integers(0, 300, lengths.sum(), dtype=np.int32)
    trie, sequences = (
        Trie(Sequences.of(tokens, lengths), torch.device("cpu")),
        np.split(tokens, lengths.cumsum()[:-1]),
    )
    is_leaf = np.diff(trie.first_edges) == 0
    is_item = is_leaf | (trie.starts < trie.starts.take(trie.first_edges[:-1] + 1))
    assert is_item[:-1].sum() == len({sequence.tobytes() for sequence in sequences})
    for row in draws.integers(0, 10**6, 300):
        node = 0
        for token in sequences[row]:
            first, end = trie.first_edges[node : node + 2]
            node = first + trie.edge_tokens[first:end].tolist().index(token) + 1
        assert row in trie.rows_at(node)
