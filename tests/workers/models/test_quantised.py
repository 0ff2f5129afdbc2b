"""Quantised checkpoints against the libraries that write them, and quantising at load."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.quantised import Quantised
from volery.kernels.reference import Kernels
from volery.protos.api.outputs import Logprob
from volery.workers import SetupError
from volery.workers.models.checkpoint import Checkpoint
from volery.workers.models.config import parse_config
from volery.workers.models.layers.quantise import quantise
from volery.workers.models.loader import load_model
from volery.workers.models.tensors import as_llamas

from support.checkpoints import edit_json, edit_tensors
from support.encoders import saved_encoder
from support.engines import greedy, ids, load, options
from support.models import FAMILIES, TINY, random_model, save
from support.oracle import logits_of
from support.pipelines import eager, write
from support.processes import python
from support.quantised import FORMS, SIZES, publish

# Of a logprob. Integer products round their inputs, and libraries round FP4's values to 16 bits.
BOUND = 0.25
EXPERTS = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
EXPERTS |= {"linear_value_head_dim": 32, "num_experts_per_tok": 5}  # all, so no choice can flip
UP = "model.layers.0.mlp.up_proj."


def error_of(model, prompt, tokens, logprobs):
    expected = logits_of(model, [*prompt, *tokens])[len(prompt) - 1 : -1].log_softmax(-1)
    return max(abs(x.logprob - row[x.token_id]) for x, row in zip(logprobs, expected, strict=True))


def engine_error(model, folder, **settings):
    (output,) = load(folder, **settings).generate([ids(30)], greedy(8, logprobs=0))
    return error_of(model, ids(30), output.token_ids, output.logprobs)


@pytest.mark.parametrize("form", FORMS)
def test_a_published_form_gives_its_librarys_weights_and_logprobs(tmp_path, form):
    model, values = publish(form, tmp_path)
    config, tensors = Checkpoint.open(tmp_path).tensors()
    assert len(values) == 14
    for name, expected in values.items():
        weight = tensors.read(as_llamas(name, config.family), expected.shape)
        assert isinstance(weight, Quantised)
        assert torch.equal(weight.widened().to(expected.dtype), expected), name
    assert engine_error(model, tmp_path) < (5e-4 if form.startswith("fp8") else BOUND)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_gives_gptqmodels_weights(tmp_path, bits):
    """gptqmodel 7.7 packed and dequantised these. It needs another torch than ours."""
    made = load_file(Path(__file__).with_name("gptq.safetensors"))
    own = {UP + x: made[f"{bits}.{x}"] for x in ("qweight", "qzeros", "scales", "g_idx")}
    save(random_model(**FAMILIES["qwen3"], hidden_size=64, intermediate_size=16), tmp_path)
    own[UP + "bias"] = torch.zeros(16)
    edit_tensors(tmp_path, lambda x: {k: y for k, y in x.items() if not k.startswith(UP)} | own)
    settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "desc_act": False}
    edit_json(tmp_path / "config.json", quantization_config=settings)
    weight = Checkpoint.open(tmp_path).tensors()[1].read(UP + "weight", (16, 64))
    assert torch.equal(weight.widened().half(), made[f"{bits}.values"])

    for name, wrong, named in [
        ("g_idx", own[UP + "g_idx"].flip(0), "activation order"),
        ("qzeros", own[UP + "qzeros"] + 2, "not symmetric"),
        ("bias", torch.ones(16), r"up_proj\.bias"),
    ]:
        edit_tensors(tmp_path, lambda x, change={UP + name: wrong}: x | own | change)
        with pytest.raises(SetupError, match=named):
            load(tmp_path)


def test_experts_and_recurrent_layers_on_one_rank_and_two(tmp_path):
    """The recurrent layers' gates stay in 16 bits, as their makers leave them. A random hybrid
    magnifies rounding more than a plain model, and with AVX2, published int8 rounds the most."""
    cases = [("qwen3_5_moe", x) for x in ("fp8 by block", "AWQ", "NVFP4", "W8A8")]
    cases.append(("phi3", "W4A16 with zeros"))
    folders, prompt = [tmp_path / str(i) for i in range(len(cases))], ids(21)
    sizes = {
        "qwen3_5_moe": EXPERTS,
        "phi3": {"intermediate_size": 160, "rope_parameters": {"rope_type": "default"}},
    }
    models = [
        publish(form, x, name, **sizes[name])[0]
        for (name, form), x in zip(cases, folders, strict=True)
    ]
    code = (
        f"from support.two_ranks import lead_each; lead_each({list(map(str, folders))}, {[prompt]})"
    )
    results = json.loads(python(code).stdout.splitlines()[-1])
    for case, model, folder, outputs in zip(cases, models, folders, results, strict=True):
        bound = BOUND * (2 if case[1] == "W8A8" else 1)
        assert engine_error(model, folder) < bound, case
        for tokens, logprobs, _ in outputs:
            assert error_of(model, prompt, tokens, map(Logprob._make, logprobs)) < bound, case


def test_matrices_that_are_quantised_unlike_their_neighbours_are_widened_loudly(tmp_path, caplog):
    model, values = publish("fp8 by channel", tmp_path)
    plain = {UP + "weight": values[UP + "weight"]}
    edit_tensors(tmp_path, lambda x: {k: y for k, y in x.items() if not k.startswith(UP)} | plain)
    assert engine_error(model, tmp_path) < 5e-4
    assert "gate_proj and the matrices beside it are not quantised alike" in caplog.text


def group(**weights):
    own = {"weights": {"num_bits": 4} | weights, "format": "pack-quantized"}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": own}}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes'.*takes fp8, "),
        ({"quant_method": ["awq"]}, "quant_method"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 0}, "groups of"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "desc_act": True}, "desc_act"),
        ({"quant_method": "gptq", "bits": 4, "sym": False}, "sym False"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "semantics"),
        ({"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (group(num_bits=2), "num_bits 2"),
        (group(actorder="group"), "actorder"),
        (group(num_bits=8, symmetric=False), "symmetric"),
        (group() | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (group() | {"config_groups": [1]}, "not valid compressed-tensors"),
        ("awq", "quantization_config 'awq'"),
    ],
    ids=str,
)
def test_what_is_not_supported_is_refused_by_name(settings, named):
    with pytest.raises(SetupError, match=named):
        parse_config(TINY | {"model_type": "llama", "quantization_config": settings})


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda x: {k: y for k, y in x.items() if k != UP + "weight_scale"}, "lacks its tensor"),
        (lambda x: x | {UP + "weight_scale": torch.ones(7, 1)}, r"scales' shape is \(7, 1\)"),
        (lambda x: x | {UP + "weight_scale": torch.ones(192, 16)}, "groups of 8"),
        (lambda x: x | {UP + "weight_zero_point": torch.ones(192, 1)}, "zero points"),
        (lambda x: x | {UP + "pre_quant_scale": torch.ones(128)}, "pre_quant_scale"),
    ],
)
def test_tensors_that_do_not_add_up_are_refused_by_name(tmp_path, change, named):
    publish("W8A8", tmp_path)
    edit_tensors(tmp_path, change)
    with pytest.raises(SetupError, match=named):
        load(tmp_path)


@pytest.mark.parametrize(("format", "levels"), [("int8", 127), ("int4", 7)])
def test_quantising_at_load_loses_less_than_plain_rounding(format, levels):
    torch.manual_seed(0)
    weight = (
        torch.randn(3, 50, 8, 32).half() * torch.tensor([0, 1e-4, 1e-2, 1, 1, 1, 9, 900])[:, None]
    )
    steps = weight.abs().amax(3, keepdim=True).clamp(min=1e-30) / levels
    ours = (
        quantise(weight.flatten(2), format, Kernels(torch.device("cpu"), torch.float32))
        .widened()
        .view(weight.shape)
    )
    ours, plain = (
        (x - weight).square().sum((0, 1, 3)) for x in (ours, (weight / steps).round() * steps)
    )
    assert ours[0] == 0
    assert (ours[1:] < 0.95 * plain[1:]).all()


@pytest.mark.parametrize(("format", "share"), [("int8", 0.6), ("fp8", 0.6), ("int4", 0.4)])
@pytest.mark.parametrize("family", ["llama3", "qwen3_5_moe"])
def test_a_model_that_is_quantised_at_load_is_small_and_computes_with_those_values(
    tmp_path, family, format, share
):
    save(model := random_model(**FAMILIES[family] | SIZES | EXPERTS).bfloat16(), tmp_path)

    def layer_bytes(**settings):
        layers = load_model(str(tmp_path), options(**settings)).network.layers
        return sum(x.nbytes for layer in layers for x in layer.tensors().values())

    assert layer_bytes(quantization=format) < share * layer_bytes(dtype="auto")
    for name, x in model.float().named_parameters():
        if "proj" in name and not name.endswith(("_a.weight", "_b.weight")):
            x.data = quantise(x.data, format, CpuKernels()).widened()
    assert engine_error(model, tmp_path, quantization=format) < BOUND


def test_pipelines_take_quantised_models(tmp_path):
    save(random_model(**FAMILIES["llama3"] | SIZES), decoder := tmp_path / "decoder")
    saved_encoder(
        encoder := tmp_path / "encoder",
        "bert",
        hidden_size=64,
        intermediate_size=96,
        num_attention_heads=4,
    )
    nodes = {
        "ask": {"kind": "template", "text": "{query}", "max_tokens": 30},
        "score": {"kind": "score", "prompt": "ask", "label_ids": [1, 2]},
        "beam": {"kind": "beam", "prompt": "ask", "width": 2, "steps": 1},
        "other": {"kind": "template", "text": "{query}", "max_tokens": 30},
        "vector": {"kind": "embed", "prompt": "other", "model": str(encoder)},
    }
    outputs = {"score": "score", "beam": "beam.scores", "vector": "vector"}
    file = write(tmp_path, nodes, outputs, {"query": "text"})
    exact, rounded = (
        eager(file, decoder, quantization=x).run(query="owls") for x in (None, "int8")
    )
    for name in outputs:
        assert rounded[name] != exact[name]
        assert rounded[name] == pytest.approx(exact[name], abs=0.05, rel=0.03)  # CPUs round apart
    halved = eager(file, decoder, kv_dtype="float16").run(query="owls")
    assert halved["beam"] != exact["beam"]
    assert halved["beam"] == pytest.approx(exact["beam"], abs=0.005)
    with pytest.raises(SetupError, match="precision: the model's weights are int8 already"):
        eager(
            write(tmp_path, nodes, outputs, {"query": "text"}, precision="fp8"),
            decoder,
            quantization="int8",
        )


@pytest.mark.parametrize("name", ["qwen3", "gemma4_small", "gpt_oss", "qwen3_5"])
def test_an_8_bit_cache_is_small_and_close_cold_and_warm(tmp_path, name):
    every_expert = {"num_experts_per_tok": 5} if name == "gpt_oss" else {}
    folder = save(model := random_model(**FAMILIES[name] | every_expert), tmp_path)
    engine = load(folder, kv_dtype="int8", max_step_tokens=16)
    cold, warm = (engine.generate([ids(30)], greedy(8, logprobs=0))[0] for _ in range(2))
    assert (warm.cached_tokens, warm.token_ids) == (28, cold.token_ids)
    assert 1e-4 < error_of(model, ids(30), cold.token_ids, cold.logprobs) < 0.3
    exact = load(folder).runner.cache.layout
    assert engine.runner.cache.layout.bytes_per_token <= exact.bytes_per_token * 20 / 64


def test_older_spellings_load_and_the_flag_leaves_a_published_form_alone(tmp_path, caplog):
    model, _ = publish("fp8 by channel", tmp_path)
    settings = json.loads((file := tmp_path / "config.json").read_text())["quantization_config"]
    edit_json(file, quantization_config=None, compression_config=settings)
    scale = {"model.layers.0.self_attn.k_proj.output_scale": torch.ones(1)}
    edit_tensors(tmp_path, lambda x: x | scale)
    assert engine_error(model, tmp_path, quantization="int4") < 5e-4
    assert "not quantised again" in caplog.text

    edit_json(file, compression_config={"quant_method": "fbgemm_fp8"})
    with pytest.raises(SetupError, match="is F8_E4M3"):  # as its scales would not be applied
        load(tmp_path, allow_unsupported=True)
