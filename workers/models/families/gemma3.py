"""Gemma 3. Most layers have a window, and a RoPE of their own."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.protos.api.errors import SetupError
from volery.workers.models.family import WITH_WINDOWS, Family
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


class Gemma3(Family):
    model_type, name, wrappers = "gemma3_text", "Gemma3", ("gemma3",)
    layer_types, overflows_float16 = WITH_WINDOWS, True
    own_keys = {
        "query_pre_attn_scalar": (1e-6, 1e6),
        "final_logit_softcapping": (0.0, 1e6),
        "sliding_window_pattern": (1, 1 << 12),
    }
    parsed_keys = "hidden_activation", "rope_local_base_freq"
    neutral_keys = dict.fromkeys(["hidden_activation", "hidden_act"], ("gelu_pytorch_tanh",))

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return replace(
            super().layer(config),
            qk_norm=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            attention_scale=config.query_pre_attn_scalar**-0.5,
            output_norms=True,
            norm_offset=1,
            activation="gelu_tanh",
        )

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        pairs = zip(super().layers(config), config.layer_types, strict=True)
        return [replace(layer, rope=kind) for layer, kind in pairs]

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        """Older files have the global layers' at the top, and one more key for the others."""
        full, sliding = blocks_by_layer_type(values)
        local = {"rope_parameters": sliding, "rope_theta": values.get("rope_local_base_freq")}
        return {
            "full_attention": RopeSource(values | {"rope_parameters": full}, theta=1e6),
            "sliding_attention": RopeSource(local),
        }

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return replace(
            super().vocabulary(config),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping or 0,
            norm_offset=1,
        )


def blocks_by_layer_type(values: dict[str, Any]) -> list[Any]:
    blocks = values.get("rope_parameters") or {}
    if not isinstance(blocks, dict) or blocks.keys() - {*WITH_WINDOWS}:
        raise SetupError("config.json: rope_parameters must have a block for each type of layer")
    return list(map(blocks.get, WITH_WINDOWS))
