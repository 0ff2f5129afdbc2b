"""What is settled before Ray starts: each model's task, prompt and commit, and every refusal."""

import json
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from volery.cluster import launch
from volery.cluster.pipelines import with_pipelines
from volery.cluster.preflight import preflight
from volery.cluster.settings import Settings, parse_settings
from volery.protos.api.errors import SetupError
from volery.router.prompts import PromptEncoder
from volery.workers import Pipeline
from volery.workers.models.cache import ModelCache
from volery.workers.models.loader import load_model

from support.checkpoints import (
    PAIR_TEMPLATE,
    add_qwen_tokens,
    edit_json,
    edit_tensors,
    write_json,
    write_modules,
)
from support.engines import options
from support.junk import damaged, junk
from support.models import BOS, TINY, save
from support.oracle import logits_of
from support.pipelines import LABELS, assert_same, data_file, write, yes_probability

SMALL = {"ledger": ":memory:", "device": "cpu", "grpc_port": 0, "http_port": 0}


@pytest.fixture
def causal(family, tmp_path):
    return family("qwen3")[0], shutil.copytree(family("qwen3")[1], tmp_path / "models")


def saved(kind, folder, **config):
    torch.manual_seed(1)
    model = kind.from_config(AutoConfig.for_model("qwen3", **TINY, head_dim=16, **config)).eval()
    return model, save(model, folder)


def built_in(folder, **more):
    (checked,) = preflight(Settings(model=str(folder), **SMALL, **more))
    (spec,) = checked.pipelines
    assert checked.settings.pipelines_only
    return Pipeline(spec, ModelCache(str(folder), options()))


def test_fp8_nodes_on_a_quantised_model_are_refused_before_ray_starts(tiny, tmp_path):
    nodes = {
        "prompt": {"kind": "template", "text": "{query}", "max_tokens": 8},
        "vector": {"kind": "embed", "prompt": "prompt", "pooling": "last"},
    }
    file = write(tmp_path, nodes, {"vector": "vector"}, {"query": "text"}, precision="fp8")
    settings = Settings(model=str(tiny[1]), pipelines=(str(file),), quantization="int8", **SMALL)
    with pytest.raises(SetupError, match=r"nodes\.vector\.precision: .* are int8 already"):
        preflight(settings)


def pair_ids(folder, *system):
    roles = [("system", x) for x in system] + [("query", "why"), ("document", "so")]
    messages = [{"role": role, "content": text} for role, text in roles]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(messages, chat_template=PAIR_TEMPLATE)["input_ids"]


def score(pipeline, **more):
    return pipeline.run(query="why", documents=["so"], **more)["scores"][0]


@pytest.mark.parametrize("name", ["models", "acme-reranker", "Qwen3-Reranker-0.6B"])
def test_a_reranker_gets_its_own_prompt_and_tokens_whatever_its_name(causal, name):
    model, folder = causal[0], causal[1].rename(causal[1].with_name(name))
    (folder / "chat_template.jinja").write_text(PAIR_TEMPLATE)
    write_modules(folder, LogitScore={"true_token_id": LABELS[0], "false_token_id": LABELS[1]})
    pipeline = built_in(folder)
    assert_same(score(pipeline), yes_probability(model, pair_ids(folder)))
    assert_same(score(pipeline, instruction="Do"), yes_probability(model, pair_ids(folder, "Do")))

    write_modules(folder, LogitScore={"true_token_id": 7, "false_token_id": None})
    defaults = {"prompts": {"web": "Find"}, "default_prompt_name": "web"}
    write_json(folder / "config_sentence_transformers.json", defaults)
    expected = logits_of(model, pair_ids(folder, "Find"))[-1, 7].sigmoid()
    assert_same(score(built_in(folder)), expected)


@pytest.mark.parametrize("kind", ["causal", "classifier", "LogitScore"])
def test_where_the_files_do_not_give_the_prompt_a_setting_does(causal, kind):
    form = json.loads(data_file("models/Qwen3-Reranker.format.json").read_text())
    model, folder = causal
    if kind == "classifier":
        model, _ = saved(AutoModelForSequenceClassification, folder, num_labels=1)
    tokenizer = add_qwen_tokens(folder)
    labels = tokenizer.convert_tokens_to_ids(["yes", "no"])
    if kind == "LogitScore":
        write_modules(folder, LogitScore={"true_token_id": labels[0], "false_token_id": labels[1]})
    task = "rerank" if kind == "causal" else "auto"
    with pytest.raises(SetupError, match="--rerank-prompt qwen3"):
        built_in(folder, task=task)

    body = form["body"].format(instruction=form["default_instruction"], query="why", doc="so")
    prompt = tokenizer.encode(form["prefix"] + body + form["suffix"], add_special_tokens=False)
    if kind == "classifier":
        expected = model(torch.tensor([prompt])).logits.sigmoid().item()
    else:
        expected = yes_probability(model, prompt, labels)
    assert_same(score(built_in(folder, task=task, rerank_prompt="qwen3")), expected)


@pytest.mark.parametrize(("name", "task"), [("acme-reranker", "rerank"), ("Embed-v2", "embed")])
def test_a_name_decides_nothing_but_prompts_a_question(causal, name, task):
    folder = str(causal[1].rename(causal[1].with_name(name)))
    with pytest.raises(SetupError, match=f"give --task {task} or --task generate"):
        with_pipelines(Settings(model=folder))
    assert with_pipelines(Settings(model=folder, task="generate"))[1] == []


@pytest.mark.parametrize(
    ("config", "score_of"),
    [
        ({"num_labels": 1, "problem_type": "regression"}, lambda x: x[0]),
        ({"problem_type": "multi_label_classification"}, lambda x: x[1].sigmoid()),
        ({"num_labels": 1, "sentence_transformers": {"activation_fn": "Identity"}}, lambda x: x[0]),
        ({"use_sep_token": False}, lambda x: x.softmax(0)[1]),
    ],
)
def test_a_classifier_is_scored_as_its_config_says(tmp_path, config, score_of):
    model, folder = saved(AutoModelForSequenceClassification, tmp_path, **config)
    texts = ["whyso"] if "use_sep_token" in config else ["why", "so"]
    logits = model(**AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")).logits
    assert_same(score(built_in(folder)), score_of(logits[0]))


def test_an_embedder_gets_its_default_prompt(tmp_path):
    model, folder = saved(AutoModel, tmp_path)
    write_modules(folder, Pooling={"pooling_mode": ["mean"]})
    defaults = {"prompts": {"q": "{q}: "}, "default_prompt_name": "q"}
    write_json(folder / "config_sentence_transformers.json", defaults)
    expected = model(torch.tensor([[BOS, *b"{q}: owl"]]))[0][0].mean(0)
    assert_same(built_in(folder).run(input=["owl"])["embeddings"][0], expected)

    write_json(folder / "sentence_bert_config.json", {"modality_config": {"message": {}}})
    messages = [{"role": "system", "content": "{q}: "}, {"role": "user", "content": "owl"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, return_tensors="pt"
    )
    assert_same(built_in(folder).run(input=["owl"])["embeddings"][0], model(**prompt)[0][0].mean(0))


def test_a_chat_template_from_a_file_reaches_the_built_in_reranker(causal, tmp_path):
    model, folder = causal
    write_modules(folder, LogitScore={"true_token_id": LABELS[0], "false_token_id": LABELS[1]})
    (file := tmp_path / "own.jinja").write_text(PAIR_TEMPLATE, "utf-8-sig", newline="\r\n")
    pipeline = built_in(folder, chat_template=str(file))
    assert_same(score(pipeline), yes_probability(model, pair_ids(folder)))


@pytest.fixture
def refusal(tiny, monkeypatch):
    """The message of `volery serve`, which must come before it starts Ray."""
    monkeypatch.setattr(launch, "ray_runtime", lambda *_: pytest.fail("Ray was started"))

    def serve(**more):
        with pytest.raises(SetupError) as error:
            launch.launch(parse_settings({"model": str(tiny[1])} | SMALL | more)).__enter__()
        assert "\n" not in str(error.value)
        return str(error.value)

    return serve


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n{% if %}", "own.jinja, line 2: "),
        ("{{ messages | no_such_filter }}", "no_such_filter"),
        ("{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "nested too deeply"),
        ("a" * (1 << 20) + "a", "limit of 1,048,576 bytes"),
        ("\n", "is empty"),
    ],
    ids=["syntax", "filter", "depth", "size", "empty"],
)
def test_a_faulty_chat_template_is_refused(refusal, tmp_path, content, message):
    (tmp_path / "own.jinja").write_text(content)
    line = refusal(chat_template=str(tmp_path / "own.jinja"))
    assert line.startswith("--chat-template: ")
    assert message in line


@pytest.mark.parametrize("flag", ["embedder", "reranker", "pipelines"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: edit_json(f / "config.json", model_type="t5"), "model_type 't5'"),
        (lambda f: edit_json(f / "config.json", alibi=True), "alibi"),
        (lambda f: edit_json(f / "config.json", intermediate_size=8), "has shape"),
        (
            lambda f: edit_tensors(f, lambda x: x | {"linear.weight": torch.ones(1)}),
            "linear.weight",
        ),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_every_named_model_is_checked(refusal, tmp_path, flag, damage, message):
    damage(folder := saved(AutoModelForSequenceClassification, tmp_path / "other")[1])
    nodes = {
        "text": {"kind": "template", "text": "{query} {documents}", "max_tokens": 9},
        "vector": {"kind": "embed", "prompt": "text", "model": "other"},
    }
    file = write(tmp_path, nodes, {"vector": "vector"})
    line = refusal(**{flag: str(file if flag == "pipelines" else folder)})
    assert line.startswith(f"{file}: nodes.vector.model: " if flag == "pipelines" else f"--{flag} ")
    assert message in line


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"kind": "score", "labels": ["yes", "no"]}, "nodes.last.labels: 'yes' is 3 tokens"),
        ({"kind": "score", "head": "classifier"}, "nodes.last.head: "),
        ({"kind": "score", "head": "absent.safetensors"}, "nodes.last.head: cannot read"),
        ({"kind": "beam", "width": 2, "steps": 600}, "nodes.last.prompt: the bounds allow 609"),
        ({"kind": "beam", "width": 2, "steps": 6, "catalogue": "c"}, "cannot read"),
    ],
)
def test_what_a_node_needs_is_checked(refusal, tmp_path, node, message):
    nodes = {"text": {"kind": "template", "text": "{query}", "max_tokens": 9}}
    output = "last.text" if node["kind"] == "beam" else "last"
    catalogues = {"c": "absent.txt"} if "catalogue" in node else {}
    nodes["last"] = node | {"prompt": "text"}
    file = write(tmp_path, nodes, {"out": output}, {"query": "text"}, catalogues=catalogues)
    assert message in refusal(pipelines=str(file))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"dtype": "bfloat16"}, "--dtype bfloat16 needs a GPU"),
        ({"dtype": "float16", "ray_address": "auto"}, "--dtype float16 needs a GPU"),
        (
            {"device": "cuda", "kv_dtype": "float16", "ray_address": "auto"},
            "--kv-dtype float16 is for a CPU",
        ),
        ({"revision": "v1"}, "--revision is for a hub model"),
        ({"revision": "../v1"}, "revision must be the name of a branch"),
        ({"kv_tokens": 64, "kv-tokens": 128}, "kv_tokens and kv-tokens are the same setting"),
        ({"host_kv_tokens": 64, "tensor_parallel": 2}, "KV tiers are not split over devices"),
        ({"disk_kv": "/dev/null/kv"}, "--disk-kv: cannot write in /dev/null/kv"),
        ({"speculate": "/no/model"}, "--speculate /no/model: model '/no/model' is not a folder"),
    ],
)
def test_settings_that_cannot_hold_are_refused(refusal, more, message):
    assert message in refusal(**more)


@pytest.fixture(scope="module")
def described(family, tmp_path_factory):
    """A checkpoint with every kind of small file, and their contents."""
    folder = save(family("qwen3")[0], tmp_path_factory.mktemp("all"), max_shard_size="200KB")
    (folder / "chat_template.jinja").unlink()
    edit_json(folder / "tokenizer_config.json", chat_template=PAIR_TEMPLATE)
    yarn = {"type": "yarn", "factor": 2, "beta_fast": 8, "mscale": 1, "attn_factor": 0.9}
    edit_json(folder / "config.json", rope_scaling=yarn, id2label={"0": "a"}, problem_type=None)
    pooling = {"pooling_mode": "mean", "include_prompt": True}
    write_modules(folder, Pooling=pooling, LogitScore={"true_token_id": 1, "false_token_id": 2})
    about = {"prompts": {"q": "Q"}, "default_prompt_name": "q", "activation_fn": "Sigmoid"}
    write_json(folder / "config_sentence_transformers.json", about)
    inputs = {"max_seq_length": 99, "processing_kwargs": {"chat_template": {"x": 1}}}
    write_json(folder / "sentence_bert_config.json", inputs | {"modality_config": {"text": {}}})
    files = [x for x in sorted(folder.rglob("*.json")) if x.name != "tokenizer.json"]
    return folder, {x: json.loads(x.read_text()) for x in files}


@settings(max_examples=400)
@given(st.data(), st.booleans())
def test_any_small_files_load_or_are_refused_in_one_line(described, data, allowed):
    from volery.workers.models import keys

    folder, contents = described
    file = data.draw(st.sampled_from([*contents, *[folder / "config.json"] * 4]))
    changed = damaged(contents[file]) | junk
    if isinstance(contents[file], dict):
        names = st.sampled_from(sorted({*keys.HONOURED, *keys.NEUTRAL, "added_tokens_decoder"}))
        changed |= st.builds(lambda key, value: contents[file] | {key: value}, names, junk)
    write_json(file, data.draw(changed))
    try:
        chosen = {"embedder": str(folder), "allow_unsupported": allowed}
        preflight(Settings(model=str(folder), **SMALL, **chosen), weights=True)
        model = load_model(str(folder), options(max_context=64, allow_unsupported=allowed))
        PromptEncoder(model.tokenizer)
        assert model.decoder.ropes[0].isfinite().all()
    except SetupError as error:
        assert "\n" not in str(error)
    finally:
        write_json(file, contents[file])
