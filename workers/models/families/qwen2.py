"""Qwen2 and Qwen2.5."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.workers.models.family import WITH_WINDOWS, Family
from volery.workers.models.layers.spec import LayerSpec


class Qwen2(Family):
    model_type, name = "qwen2", "Qwen2"
    layer_types = WITH_WINDOWS

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return replace(super().layer(config), qkv_bias=True)  # its config does not show this
