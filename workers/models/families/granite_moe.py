"""IBM's Granite mixtures of experts."""

from dataclasses import replace

from transformers import PreTrainedConfig

from volery.kernels.interface import Routing
from volery.workers.models.families.granite import Granite
from volery.workers.models.family import expert_keys
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec


class GraniteMoe(Granite):
    model_type, name = "granitemoe", "GraniteMoe"
    own_keys = {**Granite.own_keys, **expert_keys("num_local_experts", "num_experts_per_tok")}
    renamed_tensors = {
        "block_sparse_moe": "mlp",
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "gate",
        "router": "gate",
    }

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        routing = Routing(config.num_experts_per_tok)
        experts = ExpertsSpec(
            count=config.num_local_experts, width=config.intermediate_size, routing=routing
        )
        return replace(super().layer(config), intermediate=0, experts=experts)
