"""The dense Qwen3 models."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.workers.models.family import WITH_WINDOWS, Family
from volery.workers.models.layers.spec import LayerSpec


class Qwen3(Family):
    model_type, name = "qwen3", "Qwen3"
    layer_types = WITH_WINDOWS

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        bias = config.attention_bias
        return replace(super().layer(config), qk_norm=True, qkv_bias=bias, output_bias=bias)
