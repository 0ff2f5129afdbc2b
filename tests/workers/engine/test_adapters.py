"""LoRA adapters in the engine, against peft."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from volery.workers import Engine, InvalidRequest, Request, SetupError

from support.adapters import saved_adapter
from support.capture import record_tape
from support.checkpoints import edit_json
from support.engines import DEVICE, TOKENS, assert_idle, drain, eager, greedy, ids, options
from support.models import FAMILIES, REAL_MODEL, random_model, save
from support.oracle import assert_greedy, logits_of

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
UNLIKE = [
    {},
    {"r": 16, "use_rslora": True},
    {"r": 1, "target_modules": ["q_proj", "v_proj"]},
    {"rank_pattern": {"q_proj": 3, r"layers\.1\.mlp\.up_proj": 9}},
    {"alpha_pattern": {r"0\.self_attn\..*": 11, "v_proj": 2, "proj": 99}},
    {"r": 64, "target_modules": ["down_proj"], "use_rslora": True, "rank_pattern": {"1.mlp.*": 5}},
    {"target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [1]},
    {"r": 8, "lora_alpha": 2.5},
]


def load(folder, **settings):
    return Engine.load(folder, options(**{"max_loras": 8} | settings))


@pytest.fixture(scope="module")
def eight(tiny, tmp_path_factory):
    return [
        saved_adapter(tiny[0], tmp_path_factory.mktemp("adapter"), seed, **config)
        for seed, config in enumerate(UNLIKE)
    ]


def assert_each_greedy(models, prompts, outputs):
    for model, prompt, output in zip(models, prompts, outputs, strict=True):
        assert_greedy(model, prompt, output.token_ids, TOKENS, output.logprobs)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_pefts_tokens_beside_its_own(family, name, tmp_path):
    model, folder = family(name)
    # There, peft takes the dense layer's names to mean the experts too.
    own = {"target_modules": ["q_proj", "k_proj", "o_proj"]} if name == "qwen3_moe" else {}
    adapted, source = saved_adapter(model, tmp_path, **own)
    engine = load(folder, max_step_tokens=16)
    adapters = [engine.load_adapter(source), None]
    outputs = engine.generate([ids(21)] * 2, greedy(8, logprobs=0), adapters)
    assert_each_greedy([adapted, model], [ids(21)] * 2, outputs)
    assert outputs[0].token_ids != outputs[1].token_ids


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_loras": 3, "overlap": True}, {"kv_tokens": 96, "batching": "fcfs"}],
    ids=["together", "taking turns", "preempted"],
)
def test_a_mix_of_eight_and_the_base_gives_what_each_gives_alone(tiny, eight, settings):
    engine = load(tiny[1], **settings)
    adapters = [*(engine.load_adapter(source) for _, source in eight), None] * 2
    prompts = [ids(12) + ids(i, i) for i in range(len(adapters))]
    outputs = engine.generate(prompts, greedy(20, logprobs=0), adapters)
    assert_each_greedy([*(x for x, _ in eight), tiny[0]] * 2, prompts, outputs)
    assert len(engine.usage().adapters) == settings.get("max_loras", 8)
    assert bool(engine.usage().preemptions) == ("kv_tokens" in settings)
    assert_idle(engine)
    for prompt, adapter, output in zip(prompts[:9], adapters, outputs, strict=False):
        assert engine.generate([prompt], greedy(20), adapter)[0].token_ids == output.token_ids


def test_kv_is_shared_by_equal_contents_alone(tiny, eight, tmp_path):
    engine, source = load(tiny[1]), eight[0][1]
    copied = shutil.copytree(source, tmp_path / "copied")
    rescaled = shutil.copytree(source, tmp_path / "rescaled")
    edit_json(rescaled / CONFIG, lora_alpha=6)
    sources = None, source, eight[1][1], rescaled, copied, None
    hits = [
        engine.generate([ids(41)], greedy(1), x and engine.load_adapter(x))[0].cached_tokens
        for x in sources
    ]
    assert hits == [0, 0, 0, 0, 40, 40]


def test_an_adapter_waits_for_a_slot_and_a_cancelled_request_frees_it(tiny, eight):
    engine = load(tiny[1], max_loras=1)
    for name, (_, source) in zip("ab", eight, strict=False):
        engine.add(Request(name, ids(5), greedy(9), adapter=engine.load_adapter(source)))
    assert {x.request_id for _ in range(3) for x in engine.step()} == {"a"}
    engine.cancel("a")
    assert_greedy(eight[1][0], ids(5), [t for x in drain(engine) for t in x.token_ids], TOKENS)


def test_those_that_wait_for_a_slot_hold_up_no_other_and_are_not_starved(tiny, eight):
    engine = load(tiny[1], max_loras=1)
    a, b = (engine.load_adapter(source) for _, source in eight[:2])
    for name, adapter in {"a": a, "b": b, "a again": a, "base": None}.items():
        engine.add(Request(name, ids(5), greedy(2), adapter=adapter))
    assert engine.usage().waiting == 4
    order = dict.fromkeys(x.request_id for x in drain(engine))
    assert list(order) == ["a", "base", "b", "a again"]


def test_replayed_graphs_take_adapters_that_come_later(tiny, eight):
    engine = load(tiny[1], overlap=True, max_loras=2, max_running=4, max_step_tokens=8)
    if DEVICE == "cpu":
        engine.runner.use_graphs(record_tape)
    graphs = engine.runner.num_graphs
    adapters = [None, *(engine.load_adapter(source) for _, source in eight[:4])]
    prompts = [ids(3 + 4 * i, i) for i in range(5)]
    outputs = engine.generate(prompts, greedy(6), adapters)
    assert_each_greedy([tiny[0], *(x for x, _ in eight[:4])], prompts, outputs)
    assert engine.runner.num_graphs == graphs > 0


@pytest.mark.parametrize(("quantization", "bound"), [("int8", 0.1), ("fp8", 0.3), ("int4", 0.7)])
def test_on_a_quantised_base_it_moves_the_logprobs_as_in_peft(tmp_path, quantization, bound):
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 96}
    model = random_model(**FAMILIES["llama3"] | sizes | {"initializer_range": 0.1})
    adapted, source = saved_adapter(model, tmp_path / "adapter", lora_alpha=12)
    engine, prompt = load(save(model, tmp_path / "base"), quantization=quantization), ids(40)
    (output,) = engine.generate([prompt], greedy(1, prompt_logprobs=0), engine.load_adapter(source))
    ours = torch.tensor([x.logprob for x in output.prompt_logprobs[1:]])
    theirs, base = (
        logits_of(x, prompt).log_softmax(1)[range(39), prompt[1:]] for x in (adapted, model)
    )
    assert (ours - theirs).norm() < bound * (base - theirs).norm()


def test_a_real_model_gives_pefts_tokens(real, tmp_path):
    model, tokenizer = real
    adapted, source = saved_adapter(model, tmp_path, r=16, lora_alpha=4)
    engine = load(REAL_MODEL)
    prompts = [tokenizer.encode("The capital of France is")] * 2
    outputs = engine.generate(prompts, greedy(12), [engine.load_adapter(source), None])
    for each, output in zip((adapted, model), outputs, strict=True):
        assert_greedy(each, prompts[0], output.token_ids)
    assert outputs[0].token_ids != outputs[1].token_ids


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora true"),
        ({"lora_bias": True}, "lora_bias true"),
        ({"bias": "all"}, 'bias "all"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights "pissa"'),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight, which is not supported"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_., which is not"),
        ({"target_modules": ["lm_head"]}, "lm_head, which is not supported"),
        ({"trainable_token_indices": [1]}, "trainable_token_indices"),
        ({"r": 65}, "rank 65, and max_lora_rank is 64"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_peft_can_save_and_volery_would_not_apply_is_refused(tiny, tmp_path, config, cause):
    with pytest.raises(SetupError, match=cause):
        load(tiny[1]).load_adapter(saved_adapter(tiny[0], tmp_path, **config)[1])


def without_one_factor(tensors):
    del tensors[min(tensors)]


@pytest.mark.parametrize(
    ("config", "edit", "cause"),
    [
        ({"peft_type": "IA3"}, id, 'peft_type "IA3"'),
        ({"arrow_config": {"top_k": 3}}, id, "arrow_config"),
        ({"r": 7}, id, "has rank 6, and adapter_config.json says 7"),
        ({"lora_alpha": 1e45}, id, "not finite"),
        ({"lora_alpha": "8"}, id, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, id, "alpha_pattern"),
        ({}, without_one_factor, "needs a lora_A and a lora_B"),
        ({}, lambda x: x[min(x)].fill_(torch.nan), "not finite"),
        ({}, lambda x: x.update({min(x): torch.ones(6, 7)}), "is for another model"),
        ({}, dict.clear, "adapts nothing"),
    ],
)
def test_a_faulty_adapter_is_refused_by_its_cause(tiny, eight, tmp_path, config, edit, cause):
    folder = shutil.copytree(eight[0][1], tmp_path / "adapter")
    edit(tensors := {name: x.clone() for name, x in load_file(folder / WEIGHTS).items()})
    save_file(tensors, folder / WEIGHTS)
    edit_json(folder / CONFIG, **config)
    with pytest.raises(SetupError, match=cause):
        load(tiny[1]).load_adapter(folder)


def test_a_config_as_an_editor_saves_it_is_the_same_adapter(tiny, eight, tmp_path):
    engine, folder = load(tiny[1]), shutil.copytree(eight[4][1], tmp_path / "adapter")
    text = json.dumps(json.loads((folder / CONFIG).read_text()), indent=1)
    (folder / CONFIG).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert engine.load_adapter(folder).digest == engine.load_adapter(eight[4][1]).digest


def test_files_that_have_changed_since_they_were_named_are_not_served(tiny, eight, tmp_path):
    folder = shutil.copytree(eight[0][1], tmp_path / "adapter")
    adapter = load(tiny[1]).load_adapter(folder)
    edit_json(folder / CONFIG, lora_alpha=6)
    with pytest.raises(InvalidRequest, match="have changed; load the adapter again"):
        load(tiny[1]).generate([[1]], greedy(1), adapter)
    with pytest.raises(SetupError, match="start with max_loras"):
        load(tiny[1], max_loras=0).load_adapter(folder)


def test_drafts_and_tiers_keep_adapters_apart(tiny, eight):
    engine = eager(load(tiny[1], speculate=str(tiny[1]), kv_tokens=64, host_kv_tokens=1024))
    models, adapters = [eight[0][0], tiny[0]], [engine.load_adapter(eight[0][1]), None]
    for cached in (0, 32):
        for model, adapter in zip(models, adapters, strict=True):
            (output,) = engine.generate([ids(33)], greedy(28, logprobs=0), adapter)
            assert_each_greedy([model], [ids(33)], [output])
            assert output.cached_tokens == cached
            while engine.has_work:
                engine.step()
    assert 0 < engine.usage().accepted_draft_tokens < engine.usage().draft_tokens
