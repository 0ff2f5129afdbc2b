"""Gemma 4. Its global layers have wider heads than those with a window. The small models share
KV between layers and have per-layer embeddings, and one has experts beside its dense MLP."""

from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.kernels.interface import Routing
from volery.protos.api.errors import SetupError
from volery.workers.models.families.gemma3 import Gemma3, blocks_by_layer_type
from volery.workers.models.family import WITH_WINDOWS, Family
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import ExpertsSpec, LayerSpec, VocabularySpec


class Gemma4(Family):
    model_type, name, wrappers = "gemma4_text", "Gemma4", ("gemma4",)
    layer_types = WITH_WINDOWS
    own_keys = {
        "final_logit_softcapping": (0.0, 1e6),
        "global_head_dim": (8, 1 << 12),
        **dict.fromkeys(["num_global_key_value_heads", "num_kv_shared_layers"], (0, 1 << 12)),
        **dict.fromkeys(
            ["hidden_size_per_layer_input", "vocab_size_per_layer_input"], (0, 1 << 22)
        ),
        **dict.fromkeys(["num_experts", "top_k_experts", "moe_intermediate_size"], (0, 1 << 18)),
    }
    parsed_keys = (
        "hidden_activation",
        "per_layer_config",
        "attention_k_eq_v",
        "use_double_wide_mlp",
        "enable_moe_block",
    )
    neutral_keys = {**Gemma3.neutral_keys, "use_bidirectional_attention": ("vision",)}
    # A layer that reads another's KV may still have these stored.
    spare_tensors = r"layers\.\d+\.self_attn\.[kv]_(proj|norm)\.weight"
    renamed_tensors = {".router.proj": ".mlp.gate", ".experts.": ".mlp.experts."}

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        if others := set(config.per_layer_attributes or ()) - {"head_dim", "num_key_value_heads"}:
            raise SetupError(
                f"config.json has {min(others)} in per_layer_config, which is not supported"
            )
        kinds = config.layer_types
        layers: list[LayerSpec] = []
        own_kv = kinds[: max(len(kinds) - (config.num_kv_shared_layers or 0), 0)]
        if set(own_kv) != set(kinds):
            raise SetupError("config.json: num_kv_shared_layers leaves a type of layer with no KV")
        for i, kind in enumerate(kinds):
            layer, sliding = self.layer(config.per_layer_config[i]), kind == "sliding_attention"
            if i >= len(own_kv):
                source = max(n for n, other in enumerate(own_kv) if other == kind)
                layer = replace(
                    layers[source],
                    kv_from=source,
                    intermediate=layer.intermediate * (1 + config.use_double_wide_mlp),
                )
            window = config.sliding_window if sliding else 0
            layers.append(
                replace(
                    layer,
                    rope=kind,
                    window=window,
                    values_from_keys=config.attention_k_eq_v and not sliding,
                )
            )
        return layers

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        experts = None
        if getattr(config, "enable_moe_block", False):
            routing = Routing(config.top_k_experts, activation="gelu_tanh")
            experts = ExpertsSpec(
                count=config.num_experts,
                width=config.moe_intermediate_size,
                routing=routing,
                dense="beside",
            )
        return replace(
            super().layer(config),
            qk_norm=True,
            v_norm=True,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            attention_scale=1,
            output_norms=True,
            activation="gelu_tanh",
            experts=experts,
            token_input=getattr(config, "hidden_size_per_layer_input", 0) or 0,
            scaled=True,
        )

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        full, sliding = blocks_by_layer_type(
            {"rope_parameters": values.get("rope_parameters") or config.rope_parameters}
        )
        share = 1 if isinstance(full, dict) and full.get("rope_type") == "proportional" else None
        return {
            "full_attention": RopeSource(
                {"rope_parameters": full}, 1e6, share, ("default", "linear", "proportional")
            ),
            "sliding_attention": RopeSource({"rope_parameters": sliding}),
        }

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return replace(
            super().vocabulary(config),
            embedding_scale=config.hidden_size**0.5,
            logit_cap=config.final_logit_softcapping or 0,
        )


class Gemma4Unified(Gemma4):
    model_type, name, wrappers = "gemma4_unified_text", "Gemma4Unified", ("gemma4_unified",)
