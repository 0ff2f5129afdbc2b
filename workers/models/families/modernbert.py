"""ModernBERT: an encoder with RoPE and a gated MLP, most of whose layers see only a window."""

import reprlib
from dataclasses import replace
from typing import Any

from transformers import PreTrainedConfig

from volery.common.heads import HeadSpec, HeadStep
from volery.protos.api.errors import SetupError
from volery.workers.models.family import Family
from volery.workers.models.layers.rope import RopeSource
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec

_ACTIVATIONS = "gelu", "silu"


class ModernBert(Family):
    model_type, name, is_encoder = "modernbert", "ModernBert", True
    own_keys = {
        "norm_eps": (0.0, 1.0),
        "local_attention": (2, 1 << 24),
        "global_attn_every_n_layers": (1, 1 << 12),
    }
    parsed_keys = (
        *("norm_bias", "classifier_bias", "classifier_pooling"),
        *("hidden_activation", "classifier_activation"),
        *("rope_parameters", "rope_scaling", "global_rope_theta", "local_rope_theta"),
    )
    neutral_keys = {
        **dict.fromkeys(["hidden_act", "hidden_activation", "classifier_activation"], _ACTIVATIONS),
        "position_embedding_type": ("absolute", "rope", "rotary", "sans_pos"),  # never read
    }
    spare_tensors = r"(head|decoder)\..*"
    renamed_tensors = {
        "embeddings.tok_embeddings": "embed_tokens",
        "embeddings.norm": "embed_norm",
        "final_norm": "norm",
        "attn_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        "attn.Wqkv": "self_attn.qkv_proj",
        "attn.Wo": "self_attn.o_proj",
        "mlp.Wi": "mlp.gate_up_proj",
        "mlp.Wo": "mlp.down_proj",
    }

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return LayerSpec(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            eps=config.norm_eps,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
            mlp_bias=config.mlp_bias,
            norm="layer",
            norm_bias=config.norm_bias,
            activation="silu" if config.hidden_activation == "silu" else "gelu",
            fused=True,
        )

    def layers(self, config: PreTrainedConfig) -> list[LayerSpec]:
        """The embedding's norm serves the first layer."""
        reach = {"full_attention": 0, "sliding_attention": int(config.local_attention) // 2}
        return [
            replace(
                self.layer(config),
                rope=kind,
                reach=reach[kind],
                norms_input=number > 0,
            )
            for number, kind in enumerate(config.layer_types)
        ]

    def ropes(self, values: dict[str, Any], config: PreTrainedConfig) -> dict[str, RopeSource]:
        return {kind: RopeSource({}, _theta(config, kind)) for kind in set(config.layer_types)}

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return VocabularySpec(
            size=config.vocab_size,
            eps=config.norm_eps,
            norm="layer",
            norm_bias=config.norm_bias,
            embedding_norm=True,
        )

    def classifier(self, config: PreTrainedConfig) -> HeadSpec:
        steps = (
            HeadStep("linear", "head.dense", config.hidden_size, config.classifier_bias),
            HeadStep("silu" if config.classifier_activation == "silu" else "gelu"),
            HeadStep("layer_norm", "head.norm", bias=config.norm_bias, eps=config.norm_eps),
            HeadStep("linear", "classifier", config.num_labels or 0, bias=True),
        )
        return HeadSpec(config.classifier_pooling, steps)


def _theta(config: PreTrainedConfig, kind: str) -> float:
    match rope := config.rope_parameters.get(kind):
        case {"rope_type": "default", "rope_theta": float(theta) | int(theta)} if 1 < theta < 1e18:
            if len(rope) == 2:
                return theta
    raise SetupError(f"config.json has {kind} with RoPE {reprlib.repr(rope)}: not supported")
