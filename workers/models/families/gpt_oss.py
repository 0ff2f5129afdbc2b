"""OpenAI's gpt-oss: experts with biases and clamps, sinks, and a window in every other layer."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.kernels.interface import Routing
from volery.workers.models.family import WITH_WINDOWS, Family, expert_keys
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec

_SWIGLU_DEFAULTS = {"swiglu_alpha": 1.702, "swiglu_limit": 7.0}  # transformers 5.17 has neither


class GptOss(Family):
    model_type, name, layer_types = "gpt_oss", "GptOss", WITH_WINDOWS
    own_keys = {
        **expert_keys("num_local_experts", "num_experts", "num_experts_per_tok"),
        **dict.fromkeys(_SWIGLU_DEFAULTS, (1e-6, 1e6)),
    }
    renamed_tensors = {"mlp.router": "mlp.gate"}

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        slope, limit = (getattr(config, key, x) for key, x in _SWIGLU_DEFAULTS.items())
        routing = Routing(config.num_experts_per_tok, True, "clamped", slope, limit)
        experts = ExpertsSpec(
            count=config.num_local_experts,
            width=config.intermediate_size,
            routing=routing,
            bias=True,
            interleaved=True,
        )
        bias = config.attention_bias
        return replace(
            super().layer(config),
            intermediate=0,
            experts=experts,
            sinks=True,
            qkv_bias=bias,
            output_bias=bias,
        )

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        if not (values.get("rope_parameters") or values.get("rope_scaling")):
            usual = {key: x for key, x in config.rope_parameters.items() if key != "rope_theta"}
            values = values | {"rope_parameters": usual}
        return {"": RopeSource(values, theta=150_000.0)}
