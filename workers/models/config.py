"""Reads a checkpoint's configuration, and refuses what the decoder does not compute."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig

from volery.kernels.checks import KernelShape
from volery.protos.checkpoint import read_json
from volery.protos.errors import SetupError, first_line
from volery.workers.models.rope import ROPE_TYPES

_FAMILIES = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3"}
# What follows the family in an architecture's name. Only the first kind can generate.
_HEADS = ("ForCausalLM", "ForSequenceClassification", "Model")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    """All that a layer's code depends on, beside its weights."""

    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        """Those of its matrices."""
        return self.hidden * (self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate)

    def shape(self) -> "LayerShape":
        return LayerShape(**{x.name: getattr(self, x.name) for x in fields(LayerShape)})


@dataclass(frozen=True, kw_only=True)
class ModelConfig(LayerShape):
    vocab_size: int
    layers: int
    max_positions: int
    rope: dict[str, Any]  # transformers' `rope_parameters`
    qk_norm: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    tied_embeddings: bool
    dtype: torch.dtype  # as stored
    eos_ids: frozenset[int]
    architecture: str
    labels: tuple[str, ...]  # of a classifier's outputs
    pad_id: int | None

    @property
    def generates(self) -> bool:
        return self.architecture.endswith("ForCausalLM")

    @property
    def classifies(self) -> bool:
        return self.architecture.endswith("ForSequenceClassification")

    def kernel_shape(self, block_size: int) -> KernelShape:
        return KernelShape(
            hidden=self.hidden,
            intermediate=self.intermediate,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            qk_norm=self.qk_norm,
            vocab=self.vocab_size,
            block_size=block_size,
        )


def read_config(folder: Path) -> ModelConfig:
    values = read_json(folder / "config.json")
    generation = folder / "generation_config.json"
    # A chat model often lists its end-of-turn token in only one of the two files.
    eos = _ids(read_json(generation).get("eos_token_id")) if generation.exists() else []
    return parse_config({**values, "eos_token_id": _ids(values.get("eos_token_id")) + eos})


def parse_config(values: dict[str, Any]) -> ModelConfig:
    """`values` are those of a config.json, from any version of transformers."""
    family = values.get("model_type")
    supported = [f"{name}{head}" for name in _FAMILIES.values() for head in _HEADS]
    named = values.get("architectures") or []
    if family not in _FAMILIES or any(name not in supported for name in named):
        raise SetupError(
            f"architecture {', '.join(named) or family} is not supported; "
            f"Volery runs the {', '.join(_FAMILIES.values())} families"
        )
    for name in _SIZES:
        if (size := values.get(name)) is not None and (type(size) is not int or size < 1):
            raise SetupError(f"config option {name} must be a positive integer, not {size!r}")
    try:
        hf: Any = AutoConfig.for_model(**values)
    except Exception as error:
        raise SetupError(
            f"config.json is not valid: {first_line(error.__cause__ or error)}"
        ) from error

    head_dim = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    rope = dict(hf.rope_parameters)
    layer_types = set(getattr(hf, "layer_types", None) or ()) - {"full_attention"}
    for option, value, allowed in (
        ("hidden_act", hf.hidden_act, hf.hidden_act in ("silu", "swish")),
        ("rope_type", rope.get("rope_type"), rope.get("rope_type") in ROPE_TYPES),
        ("use_sliding_window", True, not (layer_types and values.get("use_sliding_window"))),
        ("layer_types", sorted(layer_types), not layer_types),
        ("quantization_config", "any value", not values.get("quantization_config")),
        ("rope_interleaved", True, not values.get("rope_interleaved")),
        ("is_causal", False, values.get("is_causal", True)),
        ("partial_rotary_factor", "below 1", (rope.get("partial_rotary_factor") or 1) == 1),
        ("head_dim", f"{head_dim}, not a multiple of 8", head_dim % 8 == 0),
        (
            "num_key_value_heads",
            f"{hf.num_key_value_heads}, which does not divide the heads",
            hf.num_attention_heads % hf.num_key_value_heads == 0,
        ),
    ):
        if not allowed:
            raise SetupError(f"config option {option} ({value}) is not supported")

    attention_bias = family != "qwen2" and hf.attention_bias
    return ModelConfig(
        vocab_size=hf.vocab_size,
        hidden=hf.hidden_size,
        intermediate=hf.intermediate_size,
        layers=hf.num_hidden_layers,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads,
        head_dim=head_dim,
        max_positions=_max_positions(hf.max_position_embeddings, rope),
        eps=hf.rms_norm_eps,
        rope=rope,
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2" or attention_bias,  # Qwen2's config does not show its bias
        output_bias=attention_bias,
        mlp_bias=family == "llama" and hf.mlp_bias,
        tied_embeddings=hf.tie_word_embeddings,
        dtype=hf.dtype if isinstance(hf.dtype, torch.dtype) else torch.float32,
        eos_ids=frozenset(_ids(values.get("eos_token_id"))),
        architecture=named[0] if named else f"{_FAMILIES[family]}ForCausalLM",
        labels=tuple(str(label) for _, label in sorted(hf.id2label.items())),
        pad_id=hf.pad_token_id,
    )


def _max_positions(stated: int, rope: dict[str, Any]) -> int:
    """Qwen's users turn YaRN on without raising max_position_embeddings."""
    if rope["rope_type"] != "yarn":
        return stated
    original = rope.setdefault("original_max_position_embeddings", stated)
    rope["factor"] = rope.get("factor") or stated / original
    return max(stated, int(original * rope["factor"]))


def _ids(value: int | list[int] | None) -> list[int]:
    return [] if value is None else [value] if isinstance(value, int) else list(value)
