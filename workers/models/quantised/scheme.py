"""Reads a `quantization_config`.

A module's own tensors tell whether it is quantised, and mostly how. So only what they cannot tell
is taken from here, and what would change their meaning is refused. Activations' settings are not
used: they are rounded with scales found at run time, or not at all.
"""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

from volery.protos.api.errors import SetupError

Values = dict[str, Any]

_COMPRESSED_FORMATS = (
    *("int-quantized", "float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


class Scheme(NamedTuple):
    method: str = ""
    block: tuple[int, int] | None = None  # the rows and columns that share a scale


def read_scheme(values: object) -> Scheme:
    """Raises SetupError for what is not supported."""
    if values is None:
        return Scheme()
    if not isinstance(values, dict):
        raise SetupError(f"config.json has quantization_config {reprlib.repr(values)}")
    method = values.get("quant_method", "modelopt" if "quant_algo" in values else None)
    _require({"quant_method": method}, "quant_method", *_METHODS)
    try:
        return _METHODS[str(method)](values)
    except (AttributeError, LookupError, TypeError) as error:
        raise SetupError(f"config.json: its quantization_config is not valid {method}") from error


def _fp8(values: Values) -> Scheme:
    _require(values, "fmt", "e4m3", None)
    _require(values, "weight_scale_semantics", None)  # gptqmodel's, which divides by its scales
    block = values.get("weight_block_size")
    return Scheme("fp8", None if block is None else _block(block))


def _awq(values: Values) -> Scheme:
    _require(values, "bits", 4, None)
    for key in ("version", "format"):
        _require(values, key, "gemm", "GEMM", None)
    _require(values, "backend", "autoawq", "auto", None)
    return Scheme("awq", _groups(values))


def _gptq(values: Values) -> Scheme:
    _require(values, "bits", 4, 8)
    _require(values, "sym", True, None)
    for key in ("checkpoint_format", "format"):
        _require(values, key, "gptq", "gptq_v2", None)
    _require(values, "is_marlin_format", False, None)
    _require(values, "pack_dtype", "int32", None)
    for key in ("rotation", "adapter"):
        _require(values, key, None)
    if (groups := _groups(values)) and not values.get("static_groups"):
        _require(values, "desc_act", False, None)
    return Scheme("gptq", groups)


def _compressed_tensors(values: Values) -> Scheme:
    _require(values, "transform_config", None, {})
    _require(values.get("sparsity_config") or {}, "format", "dense", None)
    blocks = set()
    for group in (values.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        _require(
            {"format": group.get("format") or values.get("format")}, "format", *_COMPRESSED_FORMATS
        )
        _require(weights, "num_bits", 4, 8)
        _require(weights, "actorder", None, False, "weight", "static")
        if (weights["num_bits"], weights.get("type", "int")) != (4, "int"):
            _require(weights, "symmetric", True, None)
        if weights.get("strategy") == "block":
            blocks.add(_block(weights["block_structure"]))
    if len(blocks) > 1:
        raise SetupError("config.json: its quantization_config has several block_structures")
    return Scheme("compressed-tensors", min(blocks, default=None))


def _modelopt(values: Values) -> Scheme:
    for own in [values, *(values.get("quantized_layers") or {}).values()]:
        plain = "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION"
        _require(own, "quant_algo", *plain)
    return Scheme("modelopt")


_METHODS: dict[str, Callable[[Values], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda _: Scheme("mxfp4"),
    "modelopt": _modelopt,
}


def _groups(values: Values) -> tuple[int, int] | None:
    size = values.get("group_size", 128)
    return None if size == -1 else _block([1, size])


def _block(sizes: Any) -> tuple[int, int]:
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise SetupError(f"config.json: its quantization_config has groups of {reprlib.repr(sizes)}")


def _require(values: Values, key: str, *allowed: object) -> None:
    if (value := values.get(key)) not in allowed:
        known = ", ".join(str(x) for x in allowed if x not in (None, {}))
        raise SetupError(
            f"config.json: its quantization_config has {key} {reprlib.repr(value)}, which is not "
            f"supported{f'; Volery takes {known}' if known else ''}"
        )
