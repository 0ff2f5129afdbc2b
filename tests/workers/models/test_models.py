import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from volery.workers import SetupError
from volery.workers.models import registry
from volery.workers.models.config import parse_config
from volery.workers.models.decoder import Decoder
from volery.workers.models.families.llama import Llama

from support.checkpoints import edit_tensors
from support.engines import greedy, ids, load
from support.models import FAMILIES, TINY, random_model, save
from support.oracle import logits_of


def assert_same_logprobs(model, folder):
    prompt = ids(200)
    (output,) = load(folder).generate([prompt], greedy(1, prompt_logprobs=0))
    table = logits_of(model.float(), prompt).log_softmax(-1)
    expected = [table[i, token].item() for i, token in enumerate(prompt[1:])]
    assert [x.logprob for x in output.prompt_logprobs[1:]] == pytest.approx(expected, abs=3e-4)


def rope(**parameters):
    return {
        "model_type": "qwen3",
        "head_dim": 32,
        "rope_parameters": {"rope_theta": 1e4} | parameters,
    }


@pytest.mark.parametrize(
    "values",
    [
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
        {"model_type": "llama", "num_key_value_heads": 6, "rms_norm_eps": 0.1},
        {"model_type": "qwen3", "head_dim": 24, "attention_bias": True},
        {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
        {
            "model_type": "qwen2",
            "sliding_window": 8,
            "use_sliding_window": True,
            "max_window_layers": 1,
        },
        {
            "model_type": "ministral",
            "head_dim": 8,
            "sliding_window": 8,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        {"model_type": "phi3", "pad_token_id": None, "sliding_window": 47},
        FAMILIES["qwen3_moe"] | {"norm_topk_prob": True, "decoder_sparse_step": 3},
        rope(rope_type="linear", factor=4.0),
        rope(rope_type="yarn", factor=4.0, original_max_position_embeddings=128),
        rope(
            rope_type="yarn",
            factor=4.0,
            original_max_position_embeddings=128,
            truncate=False,
            attention_factor=1.3,
            beta_fast=8,
        ),
    ],
)
def test_config_options_are_computed_as_transformers_does(tmp_path, values):
    model = random_model(**values)
    assert_same_logprobs(model, save(model, tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sharded_checkpoints_of_each_type_load(tmp_path, dtype):
    model = random_model(**FAMILIES["qwen2"])
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    save(model, tmp_path, max_shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert_same_logprobs(model, tmp_path)


def test_a_config_from_transformers_4_means_the_same():
    new = TINY | FAMILIES["llama3"]
    scaling = dict(new["rope_parameters"])
    old = new | {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    del old["rope_parameters"]
    assert parse_config(old | {"torch_dtype": "bfloat16"}) == parse_config(
        new | {"dtype": "bfloat16"}
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "GPT2LMHeadModel"),
        ({"model_type": "deepseek_v3"}, "deepseek_v3"),
        ({"model_type": "llama", "sliding_window": 64}, "sliding_window 64"),
        ({"model_type": "granite", "logits_scaling": 0}, "logits_scaling must be"),
        ({"architectures": ["GraniteForCausalLM"]}, "GraniteForCausalLM"),
        ({"architectures": ["Qwen2ForTokenClassification"]}, "Qwen2ForTokenClassification"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"head_dim": 12}, "head_dim"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"eos_token_id": "end"}, "eos_token_id"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(change, named):
    with pytest.raises(SetupError, match=named):
        parse_config(TINY | FAMILIES["qwen2"] | change)


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.layers.1.mlp.up_proj.weight"]
    save_file(tensors, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda f: (f / "model.safetensors").unlink(), "no model.safetensors"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs"), "damaged"),
        (lambda f: (f / "config.json").unlink(), "cannot read .*config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "no tokenizer.json"),
        (
            lambda f: edit_config(f, intermediate_size=104),
            r"gate_proj.weight has shape \(100, 48\)",
        ),
        (drop_tensor, "no tensor model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tiny, tmp_path, damage, named):
    folder = shutil.copytree(tiny[1], tmp_path / "model")
    damage(folder)
    with pytest.raises(SetupError, match=named):
        load(folder)


def test_a_family_may_have_names_of_its_own_for_its_tensors(tmp_path, monkeypatch):
    class Renamed(Llama):
        renamed_tensors = {".attn.": ".self_attn.", "wte": "embed_tokens"}  # noqa: RUF012

    def as_stored(name):
        return name.replace(".self_attn.", ".attn.").replace("embed_tokens", "wte")

    monkeypatch.setitem(registry.FAMILIES, "llama", Renamed())
    model = random_model(model_type="llama")
    edit_tensors(save(model, tmp_path), lambda stored: {as_stored(k): x for k, x in stored.items()})
    assert_same_logprobs(model, tmp_path)


def test_the_traced_layers_give_exactly_what_their_python_gives(family, monkeypatch):
    def logprobs():
        engine = load(family("granite")[1], device="cpu")
        return engine.generate([ids(30)], greedy(5, logprobs=3))[0].logprobs

    traced = logprobs()
    monkeypatch.setattr(Decoder, "_layers_in_one_call", None)
    assert logprobs() == traced
