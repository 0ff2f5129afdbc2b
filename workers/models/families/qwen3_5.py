"""Qwen3.5 and its successors, dense or with experts. Three layers in four are Gated DeltaNet."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.kernels.interface import DeltaSizes, Routing
from volery.protos.api.errors import SetupError
from volery.workers.models.families.qwen3 import Qwen3
from volery.workers.models.family import expert_keys
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec, VocabularySpec


class Qwen35(Qwen3):
    model_type, name, wrappers = "qwen3_5_text", "Qwen3_5", ("qwen3_5",)
    layer_types = "full_attention", "linear_attention"
    own_keys = {
        **dict.fromkeys(
            [
                "linear_num_key_heads",
                "linear_num_value_heads",
                "linear_key_head_dim",
                "linear_value_head_dim",
                "full_attention_interval",
            ],
            (1, 1 << 12),
        ),
        "linear_conv_kernel_dim": (1, 16),
    }
    neutral_keys = {
        "attn_output_gate": (True,),
        "mlp_only_layers": (),
        "output_gate_type": ("silu", "swish"),
    }

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return replace(super().layer(config), norm_offset=1, output_gate=True)

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        if "full_attention" not in config.layer_types:
            raise SetupError("config.json has no full_attention in layer_types: not supported")
        sizes = DeltaSizes(
            key_heads=config.linear_num_key_heads,
            value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            taps=config.linear_conv_kernel_dim,
        )
        layer = self.layer(config)
        recurrent = replace(layer, delta=sizes, output_gate=False, rope=None)
        return [recurrent if x == "linear_attention" else layer for x in config.layer_types]

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        return {"": RopeSource(values, share=0.25)}

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return replace(super().vocabulary(config), norm_offset=1)


class Qwen35Moe(Qwen35):
    model_type, name, wrappers = "qwen3_5_moe_text", "Qwen3_5Moe", ("qwen3_5_moe",)
    own_keys = Qwen35.own_keys | expert_keys(
        "num_experts",
        "num_experts_per_tok",
        "moe_intermediate_size",
        "shared_expert_intermediate_size",
    )
    neutral_keys = Qwen35.neutral_keys | {"norm_topk_prob": (True,)}
    renamed_tensors = {"mlp.shared_expert.": "mlp."}

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        routing = Routing(config.num_experts_per_tok)
        experts = ExpertsSpec(
            count=config.num_experts,
            width=config.moe_intermediate_size,
            routing=routing,
            dense="shared",
        )
        return replace(
            super().layer(config),
            intermediate=config.shared_expert_intermediate_size,
            experts=experts,
        )
