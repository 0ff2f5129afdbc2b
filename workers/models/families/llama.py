"""Llama 1 to 3, and the many models in their form, such as SmolLM2."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.workers.models.family import Family
from volery.workers.models.layers.spec import LayerSpec


class Llama(Family):
    model_type, name = "llama", "Llama"

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        bias = config.attention_bias
        mlp_bias = getattr(config, "mlp_bias", False)
        return replace(super().layer(config), qkv_bias=bias, output_bias=bias, mlp_bias=mlp_bias)
