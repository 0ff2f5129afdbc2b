"""IBM's dense Granite models: a Llama with four more scales."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.workers.models.families.llama import Llama
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


class Granite(Llama):
    model_type, name = "granite", "Granite"
    own_keys = dict.fromkeys(
        ["attention_multiplier", "residual_multiplier", "embedding_multiplier", "logits_scaling"],
        (1e-6, 1e6),
    )

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return replace(
            super().layer(config),
            attention_scale=config.attention_multiplier,
            residual_scale=config.residual_multiplier,
        )

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return replace(
            super().vocabulary(config),
            embedding_scale=config.embedding_multiplier,
            logit_divisor=config.logits_scaling,
        )
