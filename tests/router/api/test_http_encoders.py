"""The routes of other embedding servers, through those servers' own clients where there are any."""

import json

import cohere
import openai
import pytest
import torch
from huggingface_hub import InferenceClient
from transformers import AutoModelForSequenceClassification

from volery.cluster.pipelines import with_pipelines
from volery.cluster.settings import Settings

from support.checkpoints import write_json, write_modules
from support.encoders import saved_encoder
from support.pipelines import assert_same
from support.servers import ADMIN_KEY, LocalCluster
from support.tenants import Operator

TEXTS = ["owl", "a wren sings", "hen"]
LONG = " ".join(f"w{i}" for i in range(99))
LABELS = {0: "sad", 1: "calm", 2: "glad"}
DEEP = {"text": "a", "more": json.loads("[" * 300 + "]" * 300)}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, scoring = tmp_path_factory.mktemp("encoders"), AutoModelForSequenceClassification
    found = {
        "embedder": saved_encoder(folder / "embedder", "bert"),
        "reranker": saved_encoder(folder / "reranker", "bert", scoring, num_labels=1),
        "classifier": saved_encoder(folder / "classifier", "roberta", scoring, id2label=LABELS),
    }
    write_modules(folder / "embedder", Pooling={"pooling_mode": "mean"})
    write_json(folder / "embedder/config_sentence_transformers.json", {"prompts": {"query": "q: "}})
    return folder, found


@pytest.fixture(scope="module")
def cluster(models):
    others = {role: str(models[0] / role) for role in ("reranker", "classifier")}
    settings, specs = with_pipelines(Settings(model=str(models[0] / "embedder"), **others))
    with LocalCluster(
        models[0] / "embedder", specs=specs, pipelines_only=settings.pipelines_only
    ) as cluster:
        yield cluster


@pytest.fixture
def oracle(models):
    @torch.no_grad()
    def output(role, *texts, side="right", **cut):
        model, tokenizer = models[1][role]
        tokenizer.truncation_side = side
        result = model(**tokenizer(*texts, return_tensors="pt", truncation=True, **cut))[0][0]
        return result.mean(0) if role == "embedder" else result

    return output


def unit(vector):
    return vector / vector.norm()


def test_embeddings_take_dimensions_a_prompt_and_truncation(cluster, oracle):
    def embed(text, dimensions=None, **more):
        create = cluster.openai().embeddings.create
        return (
            create(model="tiny", input=text, extra_body=more | {"dimensions": dimensions})
            .data[0]
            .embedding
        )

    assert_same(embed("owl"), oracle("embedder", "owl"))
    assert_same(embed("owl", 8, normalize=True), unit(oracle("embedder", "owl")[:8]))
    assert_same(embed("owl", input_type="query"), oracle("embedder", "q: owl"))
    assert_same(embed(LONG, truncate=True), oracle("embedder", LONG))
    assert_same(embed(LONG, truncate="START"), oracle("embedder", LONG, side="left"))
    assert_same(embed(LONG, truncate_prompt_tokens=9), oracle("embedder", LONG, max_length=9))


def test_text_embeddings_inferences_client_gets_its_vectors(cluster, oracle, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)  # which bars any URL
    client = InferenceClient(f"{cluster.url}/embed", token="none")
    assert_same(client.feature_extraction("owl").tolist(), [unit(oracle("embedder", "owl"))])
    options = {"normalize": False, "truncate": True, "truncation_direction": "Left"}
    vectors = client.feature_extraction(LONG, **options)
    assert_same(vectors.tolist(), [oracle("embedder", LONG, side="left")])


def test_its_form_of_rerank(cluster, oracle):
    logits = [oracle("reranker", "why", x)[0] for x in TEXTS]
    best = sorted(range(3), key=lambda i: -logits[i])
    body = {"query": "why", "texts": TEXTS}
    expected = [{"index": i, "score": logits[i].sigmoid().item()} for i in best]
    assert_same(cluster.post("/rerank", body)[1], expected)
    expected = [{"index": i, "score": logits[i].item(), "text": TEXTS[i]} for i in best]
    assert_same(
        cluster.post("/rerank", body | {"raw_scores": True, "return_text": True})[1], expected
    )


def test_coheres_clients_get_their_fields(cluster, oracle):
    def relevance(text):
        return oracle("reranker", "why", text).sigmoid().item()

    call = {"model": "reranker", "query": "why"}
    reply = cohere.ClientV2("none", base_url=cluster.url).rerank(
        **call, documents=[LONG], max_tokens_per_doc=4
    )
    assert_same(reply.results[0].relevance_score, relevance("w0 w1"))

    rerank = cohere.Client("none", base_url=cluster.url).rerank
    document = {"text": "hen", "title": "owl", "url": "x"}
    (result,) = rerank(**call, documents=[document], rank_fields=["title", "text"]).results
    assert_same(result.relevance_score, relevance("title: owl\ntext: hen"))
    assert result.document.title == "owl"
    first, second = "owl " * 94 + "owl", "hen"
    (result,) = rerank(**call, documents=[f"{first} {second}"], max_chunks_per_doc=9).results
    assert_same(result.relevance_score, max(relevance(first), relevance(second)))


def test_score_takes_one_query_or_pairs_and_falls_back_on_cosines(cluster, oracle):
    def scores(**body):
        return [x["score"] for x in cluster.post("/score", body)[1]["data"]]

    expected = [oracle("reranker", "why", x).sigmoid().item() for x in TEXTS]
    assert_same(scores(text_1="why", text_2=TEXTS), expected)
    pairs = list(zip(["a", "a", "b"], TEXTS, strict=True))
    expected = [oracle("reranker", *pair).item() for pair in pairs]
    assert_same(scores(queries=["a", "a", "b"], documents=TEXTS, use_activation=False), expected)
    cosines = [(unit(oracle("embedder", x)) @ unit(oracle("embedder", y))).item() for x, y in pairs]
    assert_same(scores(model="embedder", text_1=["a", "a", "b"], text_2=TEXTS), cosines)


def test_classify(cluster, oracle):
    expected = [
        {"index": i, "label": LABELS[x.argmax().item()], "probs": x.softmax(0), "num_classes": 3}
        for i, x in enumerate(oracle("classifier", text) for text in TEXTS)
    ]
    assert_same(cluster.post("/classify", {"input": TEXTS})[1]["data"], expected)


@pytest.mark.parametrize(
    ("path", "body", "param", "problem"),
    [
        ("/embed", {"inputs": ["a", LONG]}, "inputs[1]", "`truncate: true`"),
        ("/v1/embeddings", {"input": [[15339, 1917]]}, "input[0]", "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": "a", "input_type": "image"}, "input_type", "one of query"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "input[0]", "bound is 2"),
        ("/rerank", {"query": "a", "texts": [LONG], "truncate": False}, "texts[0]", "bound is 128"),
        ("/rerank", {"query": "a"}, "documents", "either this or texts"),
        (
            "/rerank",
            {"query": "a", "documents": [{"body": "b"}]},
            "documents[0].text",
            "rank_fields",
        ),
        ("/rerank", {"query": "a", "documents": [DEEP]}, "documents[0]", "250 deep"),
        ("/score", {"text_1": ["a", "b"], "text_2": TEXTS}, "text_1", "one for each"),
        ("/classify", {"input": []}, "input", "is empty"),
    ],
)
def test_a_bad_request_names_its_key(cluster, path, body, param, problem):
    status, reply = cluster.post(path, body)
    assert (status, reply["error"]["param"]) == (400, param)
    assert problem in reply["error"]["message"]


@pytest.mark.parametrize(
    ("labels", "names"), [(1, ["reranker"]), (2, ["reranker", "classifier"]), (3, ["classifier"])]
)
def test_a_classifier_needs_no_settings(tmp_path, labels, names):
    saved_encoder(tmp_path, "bert", AutoModelForSequenceClassification, num_labels=labels)
    assert [spec.name for spec in with_pipelines(Settings(model=str(tmp_path)))[1]] == names


def test_texts_that_no_quota_could_hold_are_named_by_their_key(models, capsys, monkeypatch):
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    _, specs = with_pipelines(Settings(model=str(models[0] / "embedder")))
    with LocalCluster(models[0] / "embedder", specs=specs, pipelines_only=True) as cluster:
        (operator := Operator(cluster, capsys)).add("x", "--quota", 7, "--period", "30d")
        create = cluster.openai(operator.keys["x"]).embeddings.create
        with pytest.raises(openai.BadRequestError, match="input: the tenant's whole quota"):
            create(model="tiny", input=TEXTS * 300)
