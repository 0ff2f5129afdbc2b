"""A template gives the ids of its whole text, as the model's own tokenizer makes them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from volery.common.pipelines.files import read_pipelines
from volery.protos.pipeline.spec import parse_pipeline
from volery.workers import InvalidRequest, Pipeline
from volery.workers.models.cache import ModelCache
from volery.workers.models.loader import load_model
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.template import TemplateNode

from support.engines import options
from support.models import BOS, EOS, REAL_MODEL, TURN
from support.pipelines import EXAMPLES, assert_same, data_file, yes_probability


@pytest.fixture(scope="module")
def smol():
    return load_model(REAL_MODEL, options())


@pytest.fixture(scope="module")
def bytewise(tiny):
    return load_model(str(tiny[1]), options())


def encoder(model, text, **keys):
    values = {
        "name": "test",
        "inputs": {"query": "text", "documents": {"type": "texts", "max_items": 300}},
        "nodes": {
            "pairs": {"kind": "template", "text": text, "max_tokens": 2000} | keys,
            "it": {"kind": "embed", "prompt": "pairs"},
        },
        "outputs": {"it": "it"},
    }
    return prompts_of(parse_pipeline(values, Path("test.yaml")), model)


def prompts_of(spec, model):
    node = TemplateNode("pairs", spec, spec.nodes["pairs"], model)

    def prompts(query, documents, **more):
        node.prepare(job := Job("", "", {"query": query, "documents": documents} | more, {}))
        return job.values["pairs"]

    return prompts


def sentencepiece_style(split):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=split)
    backend.decoder = decoders.Metaspace()
    corpus = ["Q: the cat's D: the the cat 12 \n é好!", "the cat D: cat the D: the"] * 9
    backend.train_from_iterator(corpus, trainers.BpeTrainer(special_tokens=["<s>", "<|im_end|>"]))
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


WORDS = st.lists(st.sampled_from([*" \n!é好", "  ", "the", " cat", "'s", "12"]), max_size=8).map(
    "".join
)


@pytest.mark.parametrize("kind", ["byte-level", "by words", "whole"])
@pytest.mark.parametrize("text", ["Q: {query}\nD: {documents}<|im_end|>the", "{query}{documents}!"])
def test_the_ids_are_those_of_the_whole_text(smol, kind, text):
    if kind != "byte-level":
        smol = replace(smol, tokenizer=sentencepiece_style(split=kind == "by words"))
    prompts = encoder(smol, text)

    @settings(max_examples=300)
    @given(WORDS, st.lists(WORDS, min_size=2, max_size=3))
    def check(query, documents):
        whole = [text.format(query=query, documents=x) for x in documents]
        assert prompts(query, documents) == smol.tokenizer(whole)["input_ids"]

    check()


@pytest.mark.parametrize("language", ["en", "zh"])
def test_qwen3_rerankers_format_on_real_paragraphs(smol, language):
    form = json.loads(data_file("models/Qwen3-Reranker.format.json").read_text())
    articles = json.loads(data_file(f"xquad/xquad.{language}.json").read_text())["data"]
    paragraphs = [x for article in articles for x in article["paragraphs"]][:60]
    query, documents = paragraphs[0]["qas"][0]["question"], [x["context"] for x in paragraphs]
    (spec,) = read_pipelines([EXAMPLES / "qwen3-reranker.yaml"])
    spec.nodes["pairs"] = replace(spec.nodes["pairs"], max_tokens=256)
    instruction = spec.inputs["instruction"].default
    assert instruction == form["default_instruction"]

    encode = smol.tokenizer.encode
    prefix, suffix = encode(form["prefix"]), encode(form["suffix"])
    bodies = (
        encode(form["body"].format(instruction=instruction, query=query, doc=x)) for x in documents
    )
    expected = [prefix + body[: 256 - len(prefix) - len(suffix)] + suffix for body in bodies]
    assert prompts_of(spec, smol)(query, documents, instruction=instruction) == expected
    assert 256 in map(len, expected)


def test_qwen3_rerankers_score_is_the_sigmoid_of_yes_less_no(smol, real):
    (spec,) = read_pipelines([EXAMPLES / "qwen3-reranker.yaml"])
    spec.nodes["pairs"] = replace(spec.nodes["pairs"], max_total_tokens=8192)
    pipeline = Pipeline(spec, ModelCache("smol", options(), {"smol": smol}))
    (model, tokenizer), query = real, "boiling point of water"
    documents = ["Water boils at 100 degrees Celsius.", "Herons eat fish."]
    prefix, body, suffix = spec.nodes["pairs"].text
    labels, expected = tokenizer.convert_tokens_to_ids(["yes", "no"]), []
    for document in documents:
        text = body.format(instruction="Judge", query=query, documents=document)
        ids = [token for part in (prefix, text, suffix) for token in tokenizer.encode(part)]
        expected.append(yes_probability(model, ids, labels))
    assert_same(
        pipeline.run(query=query, documents=documents, instruction="Judge")["scores"], expected
    )


@pytest.mark.parametrize(
    ("query", "document"),
    [
        ("<|eos|>", "<|turn|>x"),
        ("<|e", "os|>"),
        ("{documents}", "{{ 7 * 7 }} {query}"),
        ("x", "|>"),
    ],
)
def test_a_users_text_stays_text(bytewise, query, document):
    prompts = encoder(bytewise, "<|turn|>{{{query}{documents}<|eos|>")
    expected = [BOS, TURN, *f"{{{query}{document}".encode(), EOS]
    assert prompts(query, [document, document]) == [expected] * 2


def test_a_prompt_has_one_bos_whoever_writes_it(bytewise):
    for text in ("{query}{documents}", "<|bos|>{query}{documents}"):
        assert encoder(bytewise, text)("a", ["b", [7, EOS]]) == [[BOS, 97, 98], [BOS, 97, 7, EOS]]
    bare = encoder(bytewise, "{query}{documents}", add_special_tokens=False)
    assert bare("a", ["b"]) == [[97, 98]]
    with pytest.raises(InvalidRequest, match="the prompt has no tokens"):
        bare("", [""])


@pytest.mark.parametrize("document", ["d" * 40, [100] * 40, "d" * 10**6])
def test_truncation_cuts_only_the_document(bytewise, document):
    prompts = encoder(bytewise, "{query}:{documents}?<|eos|>", max_tokens=20, truncate="documents")
    cut, whole = [BOS, *b"why:", *b"d" * 13, *b"?", EOS], [BOS, *b"why:a?", EOS]
    assert prompts("why", [document, "a"]) == [cut, whole]
    with pytest.raises(InvalidRequest, match=r"query: .* the bound is 20 \(max_tokens\)"):
        prompts("q" * 16, [document])


def test_input_past_a_bound_is_refused_with_the_bound(bytewise):
    prompts = encoder(bytewise, "{query}{documents}", max_tokens=10, max_total_tokens=16)
    assert len(prompts("qqq", ["a" * 6, "b" * 6])) == 2
    for documents, message in (
        (["a", "b" * 7], r"documents\[1\]: .* 11 tokens long; the bound is 10 \(max_tokens\)"),
        (["a" * 10**6], r"documents\[0\]: .* the bound is 10"),
        (["a" * 6, "b" * 6, "c"], r"documents: .* 17 tokens; the bound is 16 \(max_total_tokens\)"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            prompts("qqq", documents)
