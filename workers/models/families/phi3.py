"""Phi-3, Phi-3.5 and Phi-4: a Llama with fused matrices, and perhaps LongRoPE on part of a head."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.workers.models.family import WITH_WINDOWS, Family
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import LayerSpec


class Phi3(Family):
    model_type, name, layer_types = "phi3", "Phi3", WITH_WINDOWS
    own_code = r"([\w./-]+--)?(modeling|configuration)_phi3\.Phi3\w+|Xenova/gpt-4o"
    neutral_keys = dict.fromkeys(["attention_bias", "mlp_bias", "lm_head_bias"], (False,))

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return replace(super().layer(config), fused=True)

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        return {"": RopeSource(values, share=1, types=("default", "longrope"))}
