"""Qwen3's mixtures of experts. Some of their layers may be dense."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.kernels.interface import Routing
from volery.workers.models.families.qwen3 import Qwen3
from volery.workers.models.family import expert_keys
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec


class Qwen3Moe(Qwen3):
    model_type, name = "qwen3_moe", "Qwen3Moe"
    own_keys = expert_keys(
        "num_experts",
        "num_local_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "decoder_sparse_step",
    )
    parsed_keys = "norm_topk_prob", "mlp_only_layers"
    neutral_keys = {"shared_expert_intermediate_size": (0,), "layer_types": ()}

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        routing = Routing(config.num_experts_per_tok, config.norm_topk_prob)
        experts = ExpertsSpec(
            count=config.num_experts, width=config.moe_intermediate_size, routing=routing
        )
        return [
            layer
            if i in config.mlp_only_layers or (i + 1) % config.decoder_sparse_step
            else replace(layer, intermediate=0, experts=experts)
            for i, layer in enumerate(super().layers(config))
        ]
