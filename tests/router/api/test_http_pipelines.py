"""Reranking, embeddings and pipelines over HTTP, against transformers. They run eagerly here."""

import json

import pytest
import schemathesis
import torch
from hypothesis import Phase, given, settings
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from volery.cluster.builtin import specs as builtin
from volery.cluster.pipelines import with_pipelines
from volery.cluster.preflight import preflight
from volery.cluster.settings import Settings
from volery.common.pipelines.files import read_pipelines
from volery.protos.api.errors import SetupError
from volery.workers import Pipeline
from volery.workers.models.cache import ModelCache

from support.chats import TAGGED, chat_tokenizer
from support.engines import options
from support.models import BOS, REAL_MODEL, TINY, save
from support.pipelines import EXAMPLES, assert_same, eager, everything, request, yes_probability
from support.servers import LocalCluster


def checkpoint(kind, folder, **config):
    torch.manual_seed(1)
    model = kind.from_config(AutoConfig.for_model("qwen3", **TINY, head_dim=16, **config)).eval()
    return model, save(model, folder)


def describe_pooling(folder, pooling, *kinds):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling/config.json").write_text(
        json.dumps({pooling: True, "include_prompt": True})
    )
    modules = [{"type": f"sentence_transformers.models.{x}", "path": "1_Pooling"} for x in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return checkpoint(
        AutoModelForSequenceClassification, tmp_path_factory.mktemp("c"), num_labels=1
    )


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    model, folder = checkpoint(AutoModel, tmp_path_factory.mktemp("e"))
    describe_pooling(folder, "pooling_mode_mean_tokens", "Transformer", "Pooling", "Normalize")
    return model, folder


@pytest.fixture(scope="module")
def cluster(tiny, classifier, encoder, tmp_path_factory):
    folder = save(tiny[0], tmp_path_factory.mktemp("served"))
    chat_tokenizer(TAGGED, "added").save_pretrained(folder)
    file = str(everything(folder))
    chosen = Settings(
        model=str(folder), reranker=str(classifier[1]), embedder=str(encoder[1]), pipelines=(file,)
    )
    with LocalCluster(folder, specs=with_pipelines(chosen)[1]) as cluster:
        yield cluster


@torch.no_grad()
def test_rerank_gives_the_classifiers_scores_best_first_also_past_its_bounds(cluster, classifier):
    tokenizer, documents = chat_tokenizer(""), [f"text {i} " * (i % 40 + 1) for i in range(150)]
    pairs = [torch.tensor([tokenizer("why", x)["input_ids"]]) for x in documents]
    expected = [classifier[0](pair).logits.sigmoid().item() for pair in pairs]
    body = {
        "model": "reranker",
        "query": "why",
        "documents": [{"text": documents[0]}, *documents[1:]],
    }
    status, reply = cluster.post("/v1/rerank", body)
    assert status == 200
    assert_same([x["relevance_score"] for x in reply["results"]], sorted(expected, reverse=True))
    for result in reply["results"]:
        assert_same(result["relevance_score"], expected[result["index"]])
        assert result["document"] == {"text": documents[result["index"]]}
    assert len(reply["charges"]) > 1
    assert reply["usage"]["total_tokens"] > sum(len(x) - len("text ") for x in documents)

    body |= {"documents": documents[:5], "top_n": 2, "return_documents": False}
    results = cluster.post("/v2/rerank", body)[1]["results"]
    assert [list(x) for x in results] == [["index", "relevance_score"]] * 2
    assert cluster.post("/rerank", body | {"documents": []})[1]["results"] == []
    assert cluster.post("/v1/rerank", body | {"model": "other"})[0] == 404


@torch.no_grad()
def test_embeddings_are_pooled_as_the_checkpoint_says(cluster, encoder):
    texts = ["owl", "a wren sings"]
    states = [encoder[0](torch.tensor([[BOS, *x.encode()]]))[0][0].mean(0) for x in texts]
    expected = [(x / x.norm()).tolist() for x in states]
    create = cluster.openai().embeddings.create
    for given_as in (
        {"input": texts},
        {"input": [[*x.encode()] for x in texts], "encoding_format": "float"},
    ):
        reply = create(model=str(encoder[1]), **given_as)
        assert_same([x.embedding for x in reply.data], expected)
    assert_same(create(model="embedder", input="owl").data[0].embedding, expected[0])
    for body, param in [
        ({"input": ""}, "input"),
        ({"input": ["a"] * 130 + ["x" * 600]}, "input[130]"),
        ({"input": "x", "dimensions": 49}, "dimensions"),
    ]:
        assert cluster.post("/v1/embeddings", body)[1]["error"]["param"] == param


def test_any_pipeline_by_its_name(cluster):
    status, reply = cluster.post("/v1/pipelines/everything", {"inputs": request(), "bid": 2})
    oracle = eager(cluster.folder / "everything.yaml", cluster.folder)
    assert_same(reply["outputs"], dict(oracle.run(**request())))
    assert (status, reply["charge"]["bid"], reply["worker"]) == (200, 2, "w0")
    assert cluster.post("/v1/pipelines/none", {})[0] == 404
    assert cluster.post("/v1/pipelines/everything", {"inputs": {"query": {}}})[0] == 400


def test_a_checkpoint_needs_no_settings(classifier, encoder, tiny):
    for (_, folder), names in ((classifier, ["reranker"]), (encoder, ["embedder"]), (tiny, [])):
        chosen, specs = with_pipelines(Settings(model=str(folder)))
        assert ([spec.name for spec in specs], chosen.pipelines_only) == (names, bool(names))


def test_pooling_that_would_give_other_vectors_is_refused(tmp_path):
    checkpoint(AutoModel, tmp_path)
    for pooling, kinds, message in [
        ("pooling_mode_max_tokens", ["Pooling"], "pools by max_tokens"),
        ("pooling_mode_cls_token", ["Pooling"], "cls is of no use"),
        ("pooling_mode_lasttoken", ["Pooling", "LSTM"], "LSTM module"),
    ]:
        describe_pooling(tmp_path, pooling, *kinds)
        with pytest.raises(SetupError, match=message):
            preflight(Settings(model=str(tmp_path)))


def test_qwen3_reranker_gets_the_prompt_of_the_example(family, tmp_path):
    (folder := tmp_path / "Qwen3-Reranker-0.6B").symlink_to(family("qwen3")[1])
    (spec,) = with_pipelines(Settings(model=str(folder)))[1]
    (example,) = read_pipelines([EXAMPLES / "qwen3-reranker.yaml"])
    assert [x.text for x in spec.nodes.values() if hasattr(x, "text")] == [
        example.nodes["pairs"].text
    ]
    assert spec.nodes["model"].labels == example.nodes["relevance"].labels
    assert spec.inputs["instruction"] == example.inputs["instruction"]


def test_an_instruct_model_is_asked_the_question(real):
    model, tokenizer = real
    pipeline = Pipeline(builtin.reranker(REAL_MODEL, True), ModelCache(REAL_MODEL, options()))
    text = "Question: {a}\nPassage: b\nDoes the passage answer the question? Reply Yes or No."
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True
    )
    expected = yes_probability(
        model, prompt["input_ids"], tokenizer.convert_tokens_to_ids(["Yes", "No"])
    )
    assert_same(pipeline.run(query="{a}", documents=["b"])["scores"], [expected])


@pytest.mark.parametrize("mode", schemathesis.GenerationMode)
def test_schemathesis_finds_no_server_error(cluster, mode):
    schema = schemathesis.openapi.from_url(f"{cluster.url}/openapi.json")
    statuses = set()

    def fuzz(operation):
        @settings(max_examples=25, phases=[Phase.generate])
        @given(operation.as_strategy(generation_mode=mode))
        def check(case):
            if isinstance(case.body, dict):  # or nearly all would end at 404
                case.body.pop("model", None)
            if "pipelines" in case.path:
                case.path_parameters = {"name": "everything"}
            statuses.add((response := case.call()).status_code)
            assert response.status_code < 500, response.text

        check()

    for operation in schema.get_all_operations():
        if operation.ok().method.upper() == "POST":
            fuzz(operation.ok())
    assert (200 if mode is schemathesis.GenerationMode.POSITIVE else 400) in statuses
