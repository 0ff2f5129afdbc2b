"""Scores and embeddings against transformers, one prompt at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForSequenceClassification

from volery.common.pipelines.files import read_pipelines
from volery.workers import Engine, GenerationFailed, InvalidRequest, SetupError
from volery.workers.models.cache import ModelCache
from volery.workers.pipelines.drift import fp8_drift
from volery.workers.pipelines.samples import sample_inputs
from volery.workers.serving.replica import load_replica

from support.engines import options
from support.models import BOS, EOS, FAMILIES, IN_PIPELINES, TINY, random_model, save
from support.pipelines import assert_same, eager, run_together, write, yes_probability

OPENING = "An opening of over one block: "
PAIRS = {"kind": "template", "text": OPENING + "{query}{documents}.", "max_tokens": 150}
SCORE = {"kind": "score", "prompt": "pairs", "labels": ["y", "n"]}
DOCUMENTS = ["an owl", "", "an owl", "an owlet and a wren, in a rather longer sentence"]


def ids(query, document):
    return [BOS, *f"{OPENING}{query}{document}.".encode()]


def scorer(folder, model, outputs=None, **node):
    nodes = {"pairs": PAIRS, "it": {"kind": "score", "prompt": "pairs"} | node}
    return eager(write(folder, nodes, outputs or {"scores": "it"}), model)


@torch.no_grad()
def states(model, token_ids):
    return model.model(torch.tensor([token_ids])).last_hidden_state[0]


TEXT = st.text("ab", max_size=40)
REQUEST = st.fixed_dictionaries({"query": TEXT, "documents": st.lists(TEXT, max_size=8)})


@pytest.mark.parametrize("name", IN_PIPELINES)
def test_any_order_and_packing_gives_what_transformers_gives_one_by_one(name, tmp_path):
    folder = save(model := random_model(**IN_PIPELINES[name]), tmp_path / "model")
    nodes = {
        "pairs": PAIRS,
        "score": SCORE,
        "last": {"kind": "embed", "prompt": "pairs"},
        "mean": {"kind": "embed", "prompt": "pairs", "pooling": "mean", "normalize": False},
    }
    outputs = {name: name for name in ("score", "last", "mean")}
    pipeline = eager(write(tmp_path, nodes, outputs, max_batch=3), folder, max_step_tokens=200)

    @settings(max_examples=25 if name == "qwen3" else 6)
    @given(st.lists(REQUEST, min_size=1, max_size=5))
    def check(requests):
        for inputs, result in zip(requests, run_together(pipeline, requests), strict=True):
            prompts = [ids(inputs["query"], document) for document in inputs["documents"]]
            hidden = [states(model, prompt) for prompt in prompts]
            assert_same(result["score"], [yes_probability(model, prompt) for prompt in prompts])
            assert_same(result["last"], [x[-1] / x[-1].norm() for x in hidden])
            assert_same(result["mean"], [x.mean(0) for x in hidden])

    check()


def test_the_opening_and_the_query_are_computed_once_and_nothing_is_padded(
    tiny, tmp_path, monkeypatch
):
    pipeline, rows = scorer(tmp_path, tiny[1], labels=["y", "n"]), []
    embed = (kernels := pipeline.plan.networks["it"].kernels).embed
    monkeypatch.setattr(kernels, "embed", lambda x, w: rows.append(len(x)) or embed(x, w))
    query = "q" * (2 * 16 + 3)
    inputs = {"query": query, "documents": ["a", "bb", "cccc"]}
    cold, warm = pipeline.run(**inputs), pipeline.run(**inputs)
    both = run_together(pipeline, [inputs, inputs])
    assert rows == [35 + 2 + 3 + 5] * 2 + [2 * 45]
    assert cold == warm == both[0]
    assert_same(
        both[1]["scores"], [yes_probability(tiny[0], ids(query, x)) for x in inputs["documents"]]
    )


def test_requests_at_their_bounds_fit_the_buffers(tiny, tmp_path):
    pipeline, room = scorer(tmp_path, tiny[1], labels=["y", "n"]), 150 - len(ids("", ""))
    largest = {"query": "", "documents": [letter * room for letter in "abcdefgh"]}
    for result in run_together(pipeline, [largest, {"query": "", "documents": ["a" * room]}] * 5):
        assert_same(result["scores"][0], yes_probability(tiny[0], ids("", "a" * room)))


@pytest.mark.parametrize("output", ["probability", "log_probability", "sigmoid", "logit"])
def test_label_tokens(tiny, tmp_path, output):
    ports = {"one": "it", "all": "it.all", "best": "it.label"}
    pipeline = scorer(tmp_path, tiny[1], ports, labels=["a", "b", "c"], label="b", output=output)
    result = pipeline.run(query="q", documents=DOCUMENTS)
    logits = torch.stack(
        [tiny[0].lm_head(states(tiny[0], ids("q", x))[-1])[97:100] for x in DOCUMENTS]
    )
    table = {"probability": logits.softmax(1), "log_probability": logits.log_softmax(1)}
    expected = (table | {"sigmoid": logits.sigmoid(), "logit": logits})[output]
    best = ["abc"[i] for i in logits.argmax(1)]
    assert_same(result, {"one": expected[:, 1], "all": expected, "best": best})


@pytest.mark.parametrize("labels", [["fit"], ["bad", "good"]])
def test_a_classifiers_own_head(tmp_path, labels):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        **TINY | FAMILIES["qwen3"], id2label=dict(enumerate(labels)), pad_token_id=EOS
    )
    model = AutoModelForSequenceClassification.from_config(config).eval()
    folder = save(model, tmp_path / "classifier")
    nodes = {
        "pairs": {"kind": "template", "text": "{query}{documents}", "max_tokens": 9},
        "it": {"kind": "score", "prompt": "pairs", "head": "classifier", "model": "./classifier"},
    }
    documents = [[3, 4], [5, EOS, EOS], [EOS, 6]]  # it is read before any padding at the end
    logits = torch.cat([model(torch.tensor([[BOS, 1, *x]])).logits for x in documents])
    expected = logits.softmax(1) if len(labels) > 1 else logits.sigmoid()
    pipeline = eager(write(tmp_path, nodes, {"all": "it.all"}), None)
    assert_same(pipeline.run(query=[1], documents=documents), {"all": expected})

    tight = nodes | {"pairs": nodes["pairs"] | {"max_total_tokens": 12}}
    with pytest.raises(InvalidRequest, match="the bound is 12"):  # its padding was what they shared
        eager(write(tmp_path, tight, {"all": "it.all"}), None).run(
            query=[1] + [EOS] * 6, documents=[[EOS], [2], [3]]
        )

    with pytest.raises(SetupError, match="Qwen3ForSequenceClassification cannot generate"):
        Engine.load(folder, options())
    if len(labels) > 1:
        with pytest.raises(
            SetupError, match=r"nodes\.it\.label: is missing; say which of bad, good"
        ):
            eager(write(tmp_path, nodes, {"scores": "it"}), None)


def test_an_embedding_checkpoint_with_no_head(tiny, tmp_path):
    nodes = {"pairs": PAIRS, "it": {"kind": "embed", "prompt": "pairs", "normalize": False}}
    bare = save(tiny[0].model, tmp_path / "bare")
    result = eager(write(tmp_path, nodes, {"it": "it"}), bare).run(query="q", documents=["a"])
    assert_same(result["it"], states(tiny[0], ids("q", "a"))[-1:])


@pytest.mark.parametrize("layers", [1, 6])
def test_a_head_from_a_file(tiny, tmp_path, layers):
    torch.manual_seed(0)
    hidden = [x for _ in range(layers - 1) for x in (torch.nn.Linear(48, 48), torch.nn.GELU())]
    head = torch.nn.Sequential(*hidden, torch.nn.Linear(48, 1, bias=False))  # "10" is after "8"
    save_file(head.state_dict(), tmp_path / "head.safetensors")
    pipeline = scorer(tmp_path, tiny[1], head="head.safetensors", activation="gelu", output="logit")
    expected = [head(states(tiny[0], ids("q", x))[-1]).item() for x in DOCUMENTS]
    assert_same(pipeline.run(query="q", documents=DOCUMENTS)["scores"], expected, 1e-5)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ({"labels": ["yes", "n"]}, "labels: 'yes' is 3 tokens"),
        ({"label_ids": [1, 320]}, "label_ids: token id 320 is outside the vocabulary"),
        ({"label_ids": [-1, 1]}, "label_ids: token id -1 is outside the vocabulary"),
        ({"labels": ["y", "n"], "label": "m"}, "label: must be one of y, n"),
        ({"head": "classifier"}, "head: the model is a LlamaForCausalLM"),
        ({"head": "absent.safetensors"}, "head: cannot read"),
        ({"head": "narrow.safetensors"}, r"head: weight in .* has shape \(1, 47\)"),
        ({"head": "deep.safetensors"}, "activation: is missing"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_at_load(tiny, tmp_path, node, message):
    save_file({"weight": torch.ones(1, 47)}, tmp_path / "narrow.safetensors")
    deep = {"0.weight": torch.ones(2, 48), "1.weight": torch.ones(1, 2)}
    save_file(deep, tmp_path / "deep.safetensors")
    with pytest.raises(SetupError, match=rf"test\.yaml: nodes\.it\.{message}"):
        scorer(tmp_path, tiny[1], **node)


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"max_tokens": 513}, "the model's context is 512"),
        ({"max_tokens": 9}, "the fixed text alone"),
    ],
)
def test_bounds_that_cannot_be_met_are_refused_at_load(tiny, tmp_path, bounds, message):
    with pytest.raises(SetupError, match=message):
        eager(write(tmp_path, {"pairs": PAIRS | bounds, "it": SCORE}, {"it": "it"}), tiny[1])


def test_nodes_may_name_other_models_and_equal_models_share_weights(family, tmp_path):
    (served, folder), (other, other_folder) = family("llama3"), family("qwen3")
    (tmp_path / "alias").symlink_to(folder)
    nodes = {}
    for name, model in (("a", None), ("b", "alias"), ("c", str(other_folder))):
        nodes |= {f"{name}_text": PAIRS, name: SCORE | {"prompt": f"{name}_text", "model": model}}
    specs = read_pipelines([write(tmp_path, nodes, {name: name for name in "abc"})])
    replica = load_replica(str(folder), options(), specs)
    pipeline = replica.pipelines["test"]
    expected = [[yes_probability(x, ids("q", "d"))] for x in (served, served, other)]
    assert_same(list(pipeline.run(query="q", documents=["d"]).values()), expected)
    decoders = pipeline.plan.networks
    assert decoders["a"] is decoders["b"] is replica.engine.runner.decoder


def test_sum_and_top_k_keep_ties_in_order_and_short_lists_short(tmp_path):
    inputs = {
        "names": {"type": "texts", "max_items": 40},
        "a": {"type": "numbers", "each": "names"},
        "lift": {"type": "number", "default": 1},
    }
    nodes = {
        "sum": {"kind": "sum", "weights": {"a": -2, "lift": 10}, "bias": 0.5},
        "top": {"kind": "top_k", "scores": "sum", "k": 30, "carry": {"names": "names", "a": "a"}},
        "twice": {"kind": "sum", "weights": {"top.a": 2}},
    }
    outputs = {"names": "top.names", "sums": "top.scores", "at": "top.indices", "twice": "twice"}
    pipeline = eager(write(tmp_path, nodes, outputs, inputs), None)
    requests = [
        {"names": list(map(str, range(n))), "a": [i % 3 for i in range(n)]} for n in (40, 0, 2)
    ]
    for given_inputs, result in zip(requests, run_together(pipeline, requests), strict=True):
        at = sorted(range(len(a := given_inputs["a"])), key=a.__getitem__)[:30]
        sums, twice = [10.5 - 2 * a[i] for i in at], [2 * a[i] for i in at]
        assert result == {"names": list(map(str, at)), "sums": sums, "at": at, "twice": twice}


def test_numbers_keep_their_digits_and_a_default_covers_every_entry(tmp_path):
    inputs = {
        "times": {"type": "numbers", "max_items": 3, "default": []},
        "lifts": {"type": "numbers", "each": "times", "default": 1},
    }
    nodes = {
        "sum": {"kind": "sum", "weights": {"times": 1, "lifts": 1}},
        "top": {"kind": "top_k", "scores": "sum", "k": 2},
    }
    pipeline = eager(write(tmp_path, nodes, {"top": "top.scores"}, inputs), None)
    assert pipeline.run(times=[1700000001, 1700000020, 1700000050]) == {
        "top": [1700000051, 1700000021]
    }
    assert len(pipeline.run(**sample_inputs(pipeline.spec, {}))["top"]) == 2


def test_a_request_with_nan_scores_fails_alone_and_leaves_nothing_behind(tmp_path):
    model = random_model(**FAMILIES["qwen2"])
    model.model.embed_tokens.weight.data[ord("!")] = torch.nan
    pipeline = scorer(tmp_path, save(model, tmp_path / "model"), labels=["y", "n"])
    good, bad = ({"query": "q", "documents": [x]} for x in ("a", "!" * 40))
    before, failure, after = run_together(pipeline, [good, bad, good])
    assert isinstance(failure, GenerationFailed)
    with pytest.raises(GenerationFailed, match="node it"):
        pipeline.run(**bad)
    for result in (before, after, pipeline.run(**good)):
        assert_same(result["scores"], [yes_probability(model, ids("q", "a"))])


@pytest.mark.parametrize("token", [-1, 320])
def test_an_id_outside_the_vocabulary_is_refused(tiny, tmp_path, token):
    with pytest.raises(InvalidRequest, match=rf"documents\[1\]: token id {token} is outside"):
        scorer(tmp_path, tiny[1], labels=["y", "n"]).run(query="q", documents=["a", [1, token]])


def test_fp8_drift_is_that_of_transformers_with_its_mlp_rounded(tmp_path, caplog):
    model = random_model(**FAMILIES["qwen3"], intermediate_size=96)
    folder, inputs = save(model, tmp_path / "model"), {"query": "q", "documents": DOCUMENTS}
    file = write(tmp_path, {"pairs": PAIRS, "it": SCORE}, {"it": "it"}, precision="fp8")
    exact = torch.tensor([yes_probability(model, ids("q", x)) for x in DOCUMENTS])
    assert_same(eager(file, folder).run(**inputs)["it"], exact)
    assert (
        "FALLING BACK to full precision for node it of test: this device has no FP8" in caplog.text
    )

    def rounded(x):
        scales = x.abs().amax(-1, keepdim=True) / 448
        return (x / scales).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scales

    for name, module in model.named_modules():
        if name.endswith(("gate_proj", "up_proj", "down_proj")):
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _, args: rounded(args[0]))
    gaps = (torch.tensor([yes_probability(model, ids("q", x)) for x in DOCUMENTS]) - exact).abs()
    drift = fp8_drift(*read_pipelines([file]), ModelCache(str(folder), options()), inputs)
    assert gaps.max() > 2e-3
    assert_same(drift, {"it": {"values": 8, "mean": gaps.mean(), "largest": gaps.max()}}, 5e-4)


@pytest.mark.parametrize(
    ("name", "settings", "named"),
    [
        ("qwen3_5", {}, "recurrent layers"),
        ("gemma4_small", {}, "shares KV between layers"),
        ("gemma3", {}, "150 tokens.* sliding_window of 9"),
        ("gemma3", {"max_context": 8}, "150 tokens.* sliding_window of 9"),
    ],
)
def test_attention_that_pipelines_cannot_pack_is_refused_by_name(
    family, tmp_path, name, settings, named
):
    with pytest.raises(SetupError, match=named):
        eager(
            write(tmp_path, {"pairs": PAIRS, "it": SCORE}, {"scores": "it"}),
            family(name)[1],
            **settings,
        )
