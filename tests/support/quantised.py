"""Quantised checkpoints, written and read back by other libraries.

Each writer takes a matrix, and gives its stored tensors and the values that the library finds.
"""

import json
from functools import partial
from types import SimpleNamespace

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.entrypoints.convert.converters import AutoAWQConverter, ModelOptConverter
from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from support.checkpoints import edit_json, edit_tensors
from support.models import FAMILIES, random_model, save

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4, "head_dim": 32}
SIZES |= {"initializer_range": 0.08}
_KEPT = "embed_tokens", "lm_head", "mlp.gate.", "expert_gate", "in_proj_a", "in_proj_b"


def compressed(preset, **changes):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=changes)
    scheme.format = infer_module_format(torch.nn.Linear, scheme)
    compressor = BaseCompressor.get_value_from_registry(scheme.format)

    def write(weight):
        rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
        rows = len(weight) if args.strategy == "tensor" else rows
        padded = torch.nn.functional.pad(
            weight, (0, -weight.shape[1] % columns, 0, -len(weight) % rows)
        )
        blocks = padded.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
        low, high, state = blocks.amin((1, 3)), blocks.amax((1, 3)), {"weight": weight}
        if args.strategy == "tensor_group":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        if args.strategy == "tensor":
            scale, zero = scale.flatten(), zero.flatten()
        stored = compressor.compress(
            state | {"weight_scale": scale, "weight_zero_point": zero}, scheme
        )
        return stored, compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    return {"quant_method": "compressed-tensors", "config_groups": groups}, write


def block_fp8():
    config = FineGrainedFP8Config(weight_block_size=(32, 64))
    quantiser = SimpleNamespace(quantization_config=config)

    def write(weight):
        stored = Fp8Quantize(quantiser)._quantize_one("m.weight", weight)
        values = Fp8Dequantize(quantiser)._dequantize_one(*stored.values(), torch.float32)
        return {name.removeprefix("m."): x for name, x in stored.items()}, values

    return json.loads(config.to_json_string(use_diff=False)), write


def _decompressed(converter, scheme, stored):
    converted = converter.process({f"m.{name}": x.clone() for name, x in stored.items()})
    compressor = BaseCompressor.get_value_from_registry(
        infer_module_format(torch.nn.Linear, scheme)
    )
    return compressor.decompress({name[2:]: x for name, x in converted.items()}, scheme)["weight"]


def _random_words(*size):
    return torch.randint(-(2**31), 2**31, size, dtype=torch.int32)


def awq():
    """Any bits are valid, so they are random."""
    weights = {"num_bits": 4, "symmetric": False, "group_size": 64, "strategy": "group"}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)

    def write(weight):
        rows, columns = weight.shape
        stored = {
            "qweight": _random_words(columns, rows // 8),
            "qzeros": _random_words(columns // 64, rows // 8),
            "scales": (0.005 + 0.01 * torch.rand(columns // 64, rows)).half(),
        }
        return stored, _decompressed(AutoAWQConverter(group_size=64), scheme, stored)

    return {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"}, write


def modelopt():
    def write(weight):
        rows, columns = weight.shape
        stored = {
            "weight": _random_words(rows, columns // 8).view(torch.uint8),
            "weight_scale": (50 + 200 * torch.rand(rows, columns // 16)).to(torch.float8_e4m3fn),
            "weight_scale_2": torch.tensor(2.0**-12),
            "input_scale": torch.tensor(0.01),
        }
        converter = ModelOptConverter(quant_algo="NVFP4", targets=["re:m"])
        return stored, _decompressed(converter, preset_name_to_scheme("NVFP4", ["Linear"]), stored)

    return {"quant_method": "modelopt", "quant_algo": "NVFP4"}, write


FORMS = {
    "fp8 by block": block_fp8,
    "fp8 by block, compressed": partial(compressed, "FP8_BLOCK"),
    "fp8 by channel": partial(compressed, "FP8_DYNAMIC"),
    "fp8 by tensor": partial(compressed, "FP8"),
    "W8A8": partial(compressed, "W8A8"),
    "W8A16": partial(compressed, "W8A16", strategy="group", group_size=64),
    "W4A16": partial(compressed, "W4A16", group_size=64),
    "W4A16 with zeros": partial(compressed, "W4A16_ASYM", group_size=32),
    "MXFP4": partial(compressed, "MXFP4A16"),
    "NVFP4": partial(compressed, "NVFP4A16"),
    "NVFP4 of ModelOpt": modelopt,
    "AWQ": awq,
}


def publish(form, folder, family="qwen3", **sizes):
    """Returns transformers' model with the library's values, and those by their stored names."""
    save(random_model(**FAMILIES[family] | SIZES | sizes), folder)
    (config, write), values, stored = FORMS[form](), {}, {}

    def widened(tensors):
        for name, x in tensors.items():
            if x.dim() != 2 or any(part in name for part in _KEPT):
                stored[name] = x
                continue
            pieces, values[name] = write(x)
            stored.update({name.removesuffix("weight") + key: y for key, y in pieces.items()})
        return tensors | {name: x.float() for name, x in values.items()}

    edit_tensors(folder, widened)
    model = AutoModelForCausalLM.from_pretrained(folder, disable_mmap=True).eval()
    edit_tensors(folder, lambda _: {name: x.contiguous() for name, x in stored.items()})
    edit_json(folder / "config.json", quantization_config=config)
    return model, values
