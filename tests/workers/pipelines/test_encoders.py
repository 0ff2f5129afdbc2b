"""Encoders as embedders, cross-encoders and classifiers, against the libraries that define them."""

import csv
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from volery.cluster.builtin import specs as builtin
from volery.cluster.pipelines import with_pipelines
from volery.cluster.preflight import preflight
from volery.cluster.settings import Settings
from volery.common.hub import find_model
from volery.workers import Engine, InvalidRequest, Pipeline, SetupError
from volery.workers.models.cache import ModelCache

from support.capture import record_tape
from support.checkpoints import edit_json, edit_tensors
from support.encoders import ENCODERS, MINI_LM, MS_MARCO, saved_encoder, xquad
from support.engines import options
from support.pipelines import EXAMPLES, assert_same, eager, run_together, write

TEXTS = ["owl", "A wren, and then a hen!", "heron " * 17, "x", "swifts (2) sleep on the wing"]
IDENTITY = {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def built_in(kind, model, record=None):
    pipeline = Pipeline(kind(str(model), True), ModelCache(str(model), options()), record=record)
    pipeline.forms.finish_chores()
    return pipeline


def library(kind, model):
    return kind(str(find_model(str(model))), device="cpu", local_files_only=True)


def regrouped(pipeline, name, texts, output, **inputs):
    """The outputs when the texts come backwards, in requests of several sizes that share runs."""
    groups = [x.tolist() for x in np.split(np.array(texts[::-1]), [1, 3, 6])]
    results = run_together(pipeline, [inputs | {name: group} for group in groups])
    return [x for result in results for x in result[output]][::-1]


@pytest.mark.parametrize("name", ENCODERS)
def test_every_pooling_agrees_with_transformers(tmp_path, name):
    model, tokenizer = saved_encoder(tmp_path, name)
    states = [model(**tokenizer(x, return_tensors="pt")).last_hidden_state[0] for x in TEXTS]
    pools = {"cls": lambda x: x[0], "last": lambda x: x[-1], "mean": lambda x: x.mean(0)}
    nodes = {x: {"kind": "embed", "prompt": "t", "pooling": x, "normalize": False} for x in pools}
    nodes["t"] = {"kind": "template", "text": "{texts}", "max_tokens": 128}
    inputs = {"texts": {"type": "texts", "max_items": 5}}
    pipeline = eager(write(tmp_path, nodes, {x: x for x in pools}, inputs), tmp_path)
    for pooling, pool in pools.items():
        expected = torch.stack(list(map(pool, states)))
        assert_same(pipeline.run(texts=TEXTS)[pooling], expected)
        assert_same(regrouped(pipeline, "texts", TEXTS, pooling), expected)


@pytest.mark.parametrize(
    ("name", "record"),
    [*((x, None) for x in ENCODERS), ("bert", record_tape), ("modernbert, mean", record_tape)],
)
def test_a_cross_encoder_agrees_with_transformers(tmp_path, name, record):
    model, tokenizer = saved_encoder(
        tmp_path, name, AutoModelForSequenceClassification, num_labels=1
    )
    expected = [model(**tokenizer("why", x, return_tensors="pt")).logits.item() for x in TEXTS]
    pipeline = built_in(builtin.reranker, tmp_path, record)
    assert bool(pipeline.forms.runners[0].replays) == bool(record)
    assert_same(regrouped(pipeline, "documents", TEXTS, "log_odds", query="why"), expected)
    assert pipeline.run(query="why", documents=[])["scores"] == []


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_a_long_pair_is_cut_as_the_tokenizer_cuts_it(tmp_path, name, side):
    model, tokenizer = saved_encoder(
        tmp_path, name, AutoModelForSequenceClassification, num_labels=1
    )
    pipeline, tokenizer.truncation_side = built_in(builtin.reranker, tmp_path), side
    short, long = "abc def", " ".join(f"w{i}" for i in range(60))
    blank = "a" + " " * 5000 * (name == "bert") + " b"
    for most in (21, 128):
        for query, text in [(short, long), (long, short), (long, long + " z"), (short, blank)]:
            pair = tokenizer(query, text, truncation=True, max_length=most, return_tensors="pt")
            result = pipeline.run(
                query=query, documents=[text], truncate_to=most, truncate_side=side
            )
            assert_same(result["log_odds"], model(**pair).logits[0])
    with pytest.raises(InvalidRequest, match="the bound is 128"):
        pipeline.run(query=short, documents=[long], truncate_to=0)


def test_a_documents_own_bound_cuts_it_where_nothing_is_cut_to_fit(tmp_path):
    saved_encoder(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=1)
    pipeline, long = built_in(builtin.reranker, tmp_path), "a " * 200

    def scores(document, query="why", **cut):
        return pipeline.run(query=query, documents=[document], **cut)["scores"]

    assert scores(long, truncate_to=0, truncate_value_to=3) == scores("a a a")
    with pytest.raises(InvalidRequest, match="133 tokens long; the bound is 128"):
        scores(long, "b " * 30, truncate_to=0, truncate_value_to=100)
    assert scores("a" + " " * 500_000 + "b") == scores("a")


@pytest.mark.parametrize(
    ("kind", "config", "output"),
    [
        (builtin.reranker, {"num_labels": 1, "problem_type": "regression"}, "probability"),
        (builtin.classifier, {"num_labels": 3, "problem_type": "regression"}, "logit"),
        (builtin.classifier, {"num_labels": 3} | IDENTITY, "probability"),
        (builtin.classifier, {"problem_type": "multi_label_classification"} | IDENTITY, "sigmoid"),
        (builtin.reranker, {"num_labels": 2} | IDENTITY, "probability"),
    ],
)
def test_what_training_leaves_in_a_config_changes_no_score(tmp_path, kind, config, output):
    saved_encoder(tmp_path, "bert", AutoModelForSequenceClassification, **config)
    assert kind(str(tmp_path), True).nodes["model"].output == output


@pytest.mark.parametrize("name", ["bert", "xlm-roberta"])
def test_a_markers_name_in_a_text_is_not_the_marker(tmp_path, name):
    saved_encoder(tmp_path, name)
    job = built_in(builtin.embedder, tmp_path).prepare("", {"input": ["a [SEP] b</s><s> <pad>"]})
    (ids,) = job.values["prompts"]
    assert (ids[0], ids[-1], {0, 1, 2} & {*ids[1:-1]}) == (0, 2, set())


def test_robertas_positions_pass_over_padding_among_the_ids(tmp_path):
    model, _ = saved_encoder(tmp_path, "roberta")
    expected = model(torch.tensor([[0, 9, 1, 1, 8, 2]])).last_hidden_state.mean(1)
    assert_same(
        built_in(builtin.embedder, tmp_path).run(input=[[9, 1, 1, 8]])["embeddings"], expected
    )


@pytest.mark.parametrize("name", ["bert", "roberta", "modernbert"])
def test_a_masked_word_model_embeds_as_in_sentence_transformers(tmp_path, name):
    saved_encoder(tmp_path, name, AutoModelForMaskedLM)
    expected = library(SentenceTransformer, tmp_path).encode(TEXTS).tolist()
    if name == "bert":  # as the first checkpoints have them
        edit_tensors(tmp_path, lambda x: {k.replace("Norm.bias", "Norm.beta"): x[k] for k in x})
    assert_same(built_in(builtin.embedder, tmp_path).run(input=TEXTS)["embeddings"], expected)


def test_sentence_transformers_modules_prompts_and_limit_are_applied(tmp_path):
    saved_encoder(tmp_path / "base", "bert")
    parts = [
        modules.Transformer(str(tmp_path / "base"), max_seq_length=20),
        modules.Pooling(48, "cls"),
        modules.Dense(48, 32),
        modules.LayerNorm(32),
        modules.Dense(32, 24, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"query": "ask: ", "document": "{text} "}
    oracle = SentenceTransformer(modules=parts, prompts=prompts, default_prompt_name="document")
    oracle.save(str(tmp_path / "model"), create_model_card=False)
    pipeline = built_in(builtin.embedder, tmp_path / "model")
    for ours, theirs in [
        ({}, {}),
        ({"prompt_name": "query"}, {"prompt_name": "query"}),
        ({"dimensions": 8}, {"truncate_dim": 8, "normalize_embeddings": True}),
    ]:
        result = pipeline.run(input=TEXTS, truncate_to=-1, **ours)
        assert_same(result["embeddings"], oracle.encode(TEXTS, **theirs).tolist())
    for inputs, message in [
        ({"input": TEXTS}, "the bound is 20"),
        ({"prompt_name": "passage"}, "prompt_name: must be one of .*query"),
        ({"dimensions": 25}, "over the model's 24"),
        ({"dimensions": 1.5}, "dimensions: must be an integer"),
        ({"truncate_side": "up"}, "truncate_side: must be one of right, left"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            pipeline.run(**{"input": ["a"]} | inputs)


def test_a_cross_encoder_may_have_its_head_as_modules(tmp_path):
    saved_encoder(tmp_path / "base", "modernbert")
    parts = [
        modules.Transformer(str(tmp_path / "base")),
        modules.Pooling(48, "cls"),
        modules.Dense(48, 48, bias=False, activation_function=torch.nn.GELU()),
        modules.LayerNorm(48),
        modules.Dense(48, 1, activation_function=torch.nn.Identity(), module_output_name="scores"),
    ]
    oracle = CrossEncoder(modules=parts, num_labels=1, activation_fn=torch.nn.Identity())
    oracle.save(str(tmp_path / "model"), create_model_card=False)
    (spec,) = with_pipelines(Settings(model=str(tmp_path / "model")))[1]
    result = built_in(lambda *_: spec, tmp_path / "model").run(query="why", documents=TEXTS)
    assert_same(result["scores"], oracle.predict([("why", x) for x in TEXTS]).tolist())


def test_a_head_takes_features_beside_the_state(tmp_path):
    model, tokenizer = saved_encoder(tmp_path, "bert")
    head = torch.nn.Sequential(torch.nn.Linear(50, 7), torch.nn.ReLU(), torch.nn.Linear(7, 1))
    save_file(head.state_dict(), tmp_path / "head.safetensors")
    keys = {"head": "head.safetensors", "activation": "relu", "pooling": "cls", "output": "logit"}
    nodes = {
        "t": {"kind": "template", "text": "{texts} at {prices}", "max_tokens": 128},
        "it": {"kind": "score", "prompt": "t", "features": ["prices", "hour"]} | keys,
    }
    inputs = {"texts": {"type": "texts", "max_items": 5}, "hour": "number"}
    inputs["prices"] = {"type": "numbers", "each": "texts"}
    pipeline = eager(write(tmp_path, nodes, {"it": "it"}, inputs), tmp_path)

    def expected(text, *features):
        state = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 0]
        return head(torch.cat([state, torch.tensor(features)])).item()

    requests = [
        {"texts": ["a", "b"], "prices": [3, 0.25], "hour": 7},
        {"texts": [], "prices": [], "hour": 1},
        {"texts": ["c"], "prices": [-19.99], "hour": 0},
    ]
    assert_same(
        [x["it"] for x in run_together(pipeline, requests)],
        [
            [expected("a at 3", 3.0, 7), expected("b at 0.25", 0.25, 7)],
            [],
            [expected("c at -19.99", -19.99, 0)],
        ],
    )


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("bert", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("bert", {"hidden_act": "gelu_new"}, "hidden_act"),
        ("roberta", {"is_decoder": True}, "is_decoder"),
        ("roberta", {"pad_token_id": None}, "pad_token_id"),
        ("bert", {"architectures": ["BertForTokenClassification"]}, "ForTokenClassification"),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "RoPE"),
        ("two-way qwen3", {"is_causal": "no"}, "is_causal"),
    ],
)
def test_what_would_change_an_encoders_answers_is_refused_by_name(tmp_path, name, change, named):
    saved_encoder(tmp_path, name)
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(SetupError, match=named):
        preflight(Settings(model=str(tmp_path)))


def test_an_encoder_neither_generates_nor_is_split(tmp_path):
    saved_encoder(tmp_path, "bert")
    with pytest.raises(SetupError, match="BertModel cannot generate"):
        Engine.load(tmp_path)
    with pytest.raises(SetupError, match="not split over devices"):
        preflight(Settings(model=str(tmp_path), tensor_parallel=2))


@pytest.fixture(scope="module")
def paragraphs():
    """Of both languages. Some are over every model's limit."""
    english, chinese = xquad("en")[0], xquad("zh")[0]
    return [*english[:3], max(english, key=len), *chinese[:2], max(chinese, key=len), "Hi  there "]


@pytest.mark.parametrize("model", [MINI_LM, "intfloat/e5-small-v2", "FacebookAI/xlm-roberta-base"])
def test_real_vectors_are_sentence_transformers(model, paragraphs):
    expected = library(SentenceTransformer, model).encode(paragraphs, batch_size=1).tolist()
    pipeline = built_in(builtin.embedder, model)
    assert_same(pipeline.run(input=paragraphs, truncate_to=-1)["embeddings"], expected)
    assert_same(regrouped(pipeline, "input", paragraphs, "embeddings", truncate_to=-1), expected)


@pytest.mark.parametrize("language", ["en", "zh"])
def test_real_logits_are_sentence_transformers(paragraphs, language):
    query = xquad(language)[1][0][0]
    expected = library(CrossEncoder, MS_MARCO).predict([(query, x) for x in paragraphs]).tolist()
    pipeline = built_in(builtin.reranker, MS_MARCO)
    assert_same(pipeline.run(query=query, documents=paragraphs)["scores"], expected)
    assert_same(regrouped(pipeline, "documents", paragraphs, "scores", query=query), expected)


def search_example(folder, count, step):
    """Its file, its passages from XQuAD, and every `step`th of their questions."""
    texts, questions = xquad()
    with (folder / "passages.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["id", "topic", "text"], *([i, "", x] for i, x in enumerate(texts[:count]))]
        )
    asked = [x for x in questions if x[1] < count][::step]
    return shutil.copy(EXAMPLES / "search.yaml", folder), texts[:count], asked


def reciprocal_rank(ids, answer):
    found = list(map(int, ids))
    return 1 / (1 + found.index(answer)) if answer in found else 0


some_or_all_of_xquad = pytest.mark.parametrize(
    ("count", "step"),
    [(30, 30), pytest.param(240, 1, marks=[pytest.mark.slow, pytest.mark.timeout(3600)])],
)


@some_or_all_of_xquad
def test_the_example_finds_what_sentence_transformers_finds(tmp_path, count, step):
    file, texts, questions = search_example(tmp_path, count, step)
    pipeline = eager(file, None)
    embedder, reranker = library(SentenceTransformer, MINI_LM), library(CrossEncoder, MS_MARCO)
    similarities = embedder.encode([x for x, _ in questions]) @ embedder.encode(texts).T
    ranks = {"ours": [], "theirs": []}
    for (question, answer), row in zip(questions, similarities, strict=True):
        found = np.argsort(-row)[:10]
        scores = reranker.predict([(question, texts[i]) for i in found], batch_size=1)
        ranks["theirs"].append(reciprocal_rank(found[np.argsort(-scores)[:3]], answer))
        ranks["ours"].append(reciprocal_rank(pipeline.run(question=question)["ids"], answer))
    print({x: {"recall": np.mean(np.array(y) > 0), "mrr": np.mean(y)} for x, y in ranks.items()})
    assert ranks["ours"] == ranks["theirs"]
    assert np.mean(ranks["ours"]) > 0.8


@some_or_all_of_xquad
def test_int8_encoders_lose_under_a_hundredth_of_the_examples_mrr(tmp_path, count, step):
    file, _, questions = search_example(tmp_path, count, step)
    mrr, scores = {}, {}
    for quantization in (None, "int8"):
        pipeline = eager(file, None, quantization=quantization)
        results = [(pipeline.run(question=question), answer) for question, answer in questions]
        mrr[quantization] = np.mean([reciprocal_rank(x["ids"], answer) for x, answer in results])
        scores[quantization] = [x["scores"][0] for x, _ in results]
    print(mrr)
    assert scores["int8"] != scores[None]
    assert mrr["int8"] > 0.99 * mrr[None] > 0.8
