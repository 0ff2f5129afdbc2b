"""Checkpoints in the forms that their makers publish: wrapped, in pieces, or in older spellings."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from volery.cluster.builtin.specs import embedder
from volery.common.text.tokenizer import load_tokenizer
from volery.workers import SetupError
from volery.workers.models.config import parse_config

from support.checkpoints import edit_json, edit_tensors
from support.engines import TOKENS, greedy, ids, load
from support.models import (
    FAMILIES,
    TINY,
    TURN,
    byte_tokenizer,
    random_model,
    save,
    scripted_model,
    unsettled,
)
from support.oracle import assert_greedy
from support.pipelines import eager, write

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 48,
}


def assert_same(model, folder, length=40, **settings):
    (output,) = load(folder, **settings).generate([ids(length)], greedy(8, logprobs=0))
    assert_greedy(model, ids(length), output.token_ids, TOKENS, output.logprobs)


@pytest.mark.parametrize(
    ("wrapper", "text", "vision"),
    [
        ("gemma3", "gemma3", VISION | {"image_size": 32, "patch_size": 2}),
        ("mistral3", "mistral_window", VISION),
        ("gemma4", "gemma4_small", VISION | {"num_key_value_heads": 2, "head_dim": 8}),
        ("gemma4_unified", "gemma4_unified", None),
        ("qwen3_5", "qwen3_5", QWEN_VISION),
        ("qwen3_5_moe", "qwen3_5_moe", QWEN_VISION),
    ],
)
def test_the_text_model_in_a_multimodal_one_is_served(tmp_path, wrapper, text, vision):
    torch.manual_seed(0)
    values = json.loads(json.dumps(TINY | FAMILIES[text]))
    config = AutoConfig.for_model(wrapper, text_config=values, vision_config=vision)
    model = unsettled(AutoModelForImageTextToText.from_config(config))
    assert_same(model, save(model, tmp_path))


def test_gemma_3s_first_spelling_means_the_same():
    new = {"model_type": "gemma3_text", "num_hidden_layers": 4} | FAMILIES["gemma3"]
    old = {key: x for key, x in new.items() if key not in ("rope_parameters", "layer_types")}
    old |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 100.0}
    assert parse_config(old | {"sliding_window_pattern": 3}) == parse_config(new)


def test_long_rope_has_its_long_factors_once_the_context_is_set_past_the_original(family):
    model, folder = family("phi3")
    assert load(folder).limits.max_context == 512
    assert_same(model, folder, 600, max_context=1024)


def test_phi_3_may_name_its_own_code_and_no_other():
    values = TINY | FAMILIES["phi3"]
    assert parse_config(
        values | {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}
    ).generates
    with pytest.raises(SetupError, match="auto_map"):
        parse_config(values | {"auto_map": {"AutoModel": "modeling_mine.Phi3Model"}})


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "granite_moe", "qwen3_5_moe"])
def test_experts_may_be_stored_as_stacks(family, tmp_path, name):
    model = family(name)[0]
    assert_same(model, save(model, tmp_path, save_original_format=False))


@pytest.mark.parametrize(
    ("lost", "named"), [(".2.w3.", "lacks expert 2"), (".4.w", r"shape \(4, ")]
)
def test_a_missing_expert_is_named(family, tmp_path, lost, named):
    folder = shutil.copytree(family("mixtral")[1], tmp_path / "model")
    edit_tensors(folder, lambda stored: {k: x for k, x in stored.items() if lost not in k})
    with pytest.raises(SetupError, match=named):
        load(folder)


def test_mxfp4_experts_are_widened_as_transformers_does(tmp_path):
    model, packed = random_model(**FAMILIES["gpt_oss"], hidden_size=64, intermediate_size=96), {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj"):
            groups = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
    edit_tensors(
        save(model, tmp_path),
        lambda stored: {k: x for k, x in stored.items() if not k.endswith("_proj")} | packed,
    )
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_same(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "change", "named"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3", {"hidden_activation": "relu"}, "hidden_activation"),
        ("gemma3", {"rope_parameters": {"rope_theta": 1e4}}, "rope_parameters"),
        ("gemma4_small", {"num_kv_shared_layers": 3}, "num_kv_shared_layers"),
        ("gemma4_moe", {"top_k_experts": None}, "experts"),
        ("mixtral", {"num_experts_per_tok": 6}, "6 of 5 experts"),
        ("mixtral", {"num_local_experts": 2.5}, "num_local_experts"),
        ("mistral_window", {"sliding_window": -1}, "sliding_window"),
        ("gpt_oss", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "linear_num_key_heads"),
        ("qwen3_5", {"partial_rotary_factor": 0.1}, "partial_rotary_factor"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5", {"model_type": "qwen3_5"}, "text_config"),
    ],
)
def test_what_a_family_cannot_be_is_refused_by_name(name, change, named):
    with pytest.raises(SetupError, match=named):
        parse_config(TINY | FAMILIES[name] | change)


def test_suppressed_markers_are_never_drawn(tmp_path):
    save(scripted_model([5, TURN], runner_up=7), tmp_path)
    assert load(tmp_path).generate([[5]], greedy(1))[0].token_ids == [TURN]
    edit_json(tmp_path / "generation_config.json", suppress_tokens=[TURN])
    assert load(tmp_path).generate([[5]], greedy(1))[0].token_ids == [7]


def test_a_multimodal_checkpoints_template_is_found(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text('{"chat_template": "{{ messages }}"}')
    assert load_tokenizer(tmp_path).chat_template == "{{ messages }}"


def test_a_text_model_that_was_taken_out_of_its_wrapper_keeps_its_class():
    values = TINY | FAMILIES["gemma3"] | {"architectures": ["Gemma3TextForSequenceClassification"]}
    assert parse_config(values).classifies


@pytest.mark.parametrize(("name", "most"), [("gemma3", 9), ("phi3", 512)])
def test_the_built_in_embedder_ends_where_a_pipeline_must(family, name, most):
    nodes = embedder(str(family(name)[1]), True).nodes
    assert nodes[nodes["model"].prompt].max_tokens == most


def test_catalogue_items_are_cut_to_the_window(family, tmp_path):
    _, folder = family("gemma3")
    (tmp_path / "items.txt").write_text(item := "a long item about owls")
    nodes = {
        "ask": {"kind": "template", "text": "{query}", "max_tokens": 9},
        "vector": {"kind": "embed", "prompt": "ask", "pooling": "last"},
        "it": {"kind": "nearest", "vector": "vector", "catalogue": "c", "k": 1, "text": "{item}"},
    }
    file = write(
        tmp_path, nodes, {"it": "it.scores"}, {"query": "text"}, catalogues={"c": "items.txt"}
    )
    assert eager(file, folder).run(query=item[:8])["it"] == pytest.approx([1])
