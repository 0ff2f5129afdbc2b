"""BERT, and the many models in its form, such as MiniLM, E5 and BGE."""

from transformers import PreTrainedConfig

from volery.common.heads import HeadSpec, HeadStep
from volery.workers.models.family import Family
from volery.workers.models.layers.spec import LayerSpec, VocabularySpec


class Bert(Family):
    model_type, name, is_encoder = "bert", "Bert", True
    own_keys = {"layer_norm_eps": (0.0, 1.0), "type_vocab_size": (1, 1 << 16)}
    neutral_keys = {"hidden_act": ("gelu",), "position_embedding_type": ("absolute",)}
    spare_tensors = r"(pooler|cls|lm_head)\..*|embeddings\.token_type_ids"
    renamed_tensors = {
        "bert.": "",
        "embeddings.word_embeddings": "embed_tokens",
        "embeddings.position_embeddings": "embed_positions",
        "embeddings.token_type_embeddings": "embed_types",
        "embeddings.LayerNorm": "embed_norm",
        "encoder.layer.": "layers.",
        "attention.self.query": "self_attn.q_proj",
        "attention.self.key": "self_attn.k_proj",
        "attention.self.value": "self_attn.v_proj",
        "attention.output.dense": "self_attn.o_proj",
        "attention.output.LayerNorm": "input_layernorm",
        "intermediate.dense": "mlp.up_proj",
        "output.dense": "mlp.down_proj",
        "output.LayerNorm": "post_attention_layernorm",
        ".gamma": ".weight",  # in checkpoints that came from TensorFlow
        ".beta": ".bias",
    }

    def layer(self, config: PreTrainedConfig) -> LayerSpec:
        return LayerSpec(
            hidden=config.hidden_size,
            intermediate=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads,
            head_dim=config.hidden_size // config.num_attention_heads,
            eps=config.layer_norm_eps,
            qkv_bias=True,
            output_bias=True,
            mlp_bias=True,
            norm="layer",
            norm_bias=True,
            post_norm=True,
            activation="gelu",
            gated=False,
            rope=None,
        )

    def vocabulary(self, config: PreTrainedConfig) -> VocabularySpec:
        return VocabularySpec(
            size=config.vocab_size,
            eps=config.layer_norm_eps,
            norm="layer",
            norm_bias=True,
            final_norm=False,
            embedding_norm=True,
            learned_positions=config.max_position_embeddings,
            token_types=config.type_vocab_size,
        )

    def classifier(self, config: PreTrainedConfig) -> HeadSpec:
        dense = HeadStep("linear", "pooler.dense", config.hidden_size, bias=True)
        scores = HeadStep("linear", "classifier", config.num_labels or 0, bias=True)
        return HeadSpec("cls", (dense, HeadStep("tanh"), scores))
