"""Mistral and Ministral, alone or inside Mistral 3, and Mixtral."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.kernels.interface import Routing
from volery.workers.models.family import WITH_WINDOWS, Family, expert_keys
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec


class Mistral(Family):
    model_type, name, wrappers = "mistral", "Mistral", ("mistral3",)
    layer_types = WITH_WINDOWS


class Ministral(Family):
    model_type, name, layer_types = "ministral", "Ministral", WITH_WINDOWS


class Mixtral(Family):
    model_type, name, layer_types = "mixtral", "Mixtral", WITH_WINDOWS
    own_keys = expert_keys("num_local_experts", "num_experts", "num_experts_per_tok")
    renamed_tensors = {
        "block_sparse_moe": "mlp",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        routing = Routing(config.num_experts_per_tok)
        experts = ExpertsSpec(
            count=config.num_local_experts, width=config.intermediate_size, routing=routing
        )
        return replace(super().layer(config), intermediate=0, experts=experts)

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        return {"": RopeSource(values, theta=1e6)}
