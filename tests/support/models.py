"""Tiny checkpoints, written by transformers itself."""

import copy
from itertools import pairwise

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The tokenizer has 300 tokens and the models have 320 rows. Ids below 256 are those bytes.
VOCAB = 320
BOS, EOS, TURN, GO, EN, OK = range(256, 262)
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}"
    "<|turn|>{{ m.role }}\n{{ m.content }}{{ eos_token }}{% endfor %}<|turn|>assistant\n"
)

TINY = {
    "vocab_size": VOCAB,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.25,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
FAMILIES = {
    "llama3": {
        "model_type": "llama",
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 64,
        },
    },
    "qwen2": {"model_type": "qwen2"},
    "mistral": {"model_type": "mistral", "sliding_window": None},
    "granite": {
        "model_type": "granite",
        "attention_bias": True,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "embedding_multiplier": 3.0,
        "logits_scaling": 1.5,
    },
    "qwen3": {"model_type": "qwen3", "head_dim": 16},
}
_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
_WINDOWS = {"sliding_window": 9, "head_dim": 16, "num_hidden_layers": 4}
_GEMMA_4 = _WINDOWS | {
    "model_type": "gemma4_text",
    "global_head_dim": 32,
    "final_logit_softcapping": 8.0,
    "initializer_range": 0.1,
}
_QWEN_3_5 = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 1e7, "mrope_section": [2, 1, 1], "mrope_interleaved": True},
}
_LONG_ROPE = {
    "short_factor": [1 + i / 9 for i in range(6)],
    "long_factor": [1.0 + i for i in range(6)],
}
# Those whose layers all keep every token's KV, and then the others.
FAMILIES |= {
    "phi3": {
        "model_type": "phi3",
        "hidden_size": 96,
        "pad_token_id": None,
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75} | _LONG_ROPE,
    },
    "mixtral": {"model_type": "mixtral"} | _EXPERTS,
    "granite_moe": FAMILIES["granite"] | {"model_type": "granitemoe"} | _EXPERTS,
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "moe_intermediate_size": 40,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    }
    | _EXPERTS,
}
HYBRIDS = {
    "mistral_window": {"model_type": "mistral", "sliding_window": 14},
    "gemma3": _WINDOWS
    | {
        "model_type": "gemma3_text",
        "layer_types": [
            "sliding_attention",
            "sliding_attention",
            "full_attention",
            "sliding_attention",
        ],
        "query_pre_attn_scalar": 24,
        "initializer_range": 0.1,
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "gemma4_small": _GEMMA_4
    | {
        "num_hidden_layers": 5,
        "layer_types": [
            "sliding_attention",
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "full_attention",
        ],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCAB,
    },
    "gemma4_moe": _GEMMA_4
    | {
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 5,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
    },
    "gemma4_unified": _GEMMA_4
    | {
        "model_type": "gemma4_unified_text",
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt_oss": _WINDOWS
    | _EXPERTS
    | {"model_type": "gpt_oss", "swiglu_limit": 2.0, "initializer_range": 0.15},
    "qwen3_5": {"model_type": "qwen3_5_text"} | _QWEN_3_5,
    "qwen3_5_moe": _QWEN_3_5
    | {
        "model_type": "qwen3_5_moe_text",
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "shared_expert_intermediate_size": 40,
    },
}
FAMILIES |= HYBRIDS
# Those that pipelines take, with windows that hold the tests' prompts.
IN_PIPELINES = {
    name: values | ({"sliding_window": 400} if values.get("sliding_window") else {})
    for name, values in FAMILIES.items()
    if name not in ("qwen3_5", "qwen3_5_moe", "gemma4_small")
}


def byte_tokenizer():
    spelling = bytes_to_unicode()
    words = ["<|bos|>", "<|eos|>", "<|turn|>", "go", f"{spelling[32]}EN", "ok"]
    words += [f"word{i}" for i in range(300 - 256 - len(words))]
    vocab = {token: i for i, token in enumerate([spelling[b] for b in range(256)] + words)}
    backend = Tokenizer(models.BPE(vocab, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([AddedToken(word, special=True) for word in words[:3]])
    backend.post_processor = processors.TemplateProcessing(
        single="<|bos|> $A", special_tokens=[("<|bos|>", BOS)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<|bos|>", eos_token="<|eos|>", chat_template=TEMPLATE
    )


def random_model(**values):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**copy.deepcopy(TINY | values)))
    if values.get("model_type") == "gpt_oss" and "swiglu_limit" in values:
        for layer in model.model.layers:
            layer.mlp.experts.limit = values["swiglu_limit"]  # transformers 5.17 always takes 7
    return unsettled(model)


def unsettled(model):
    """Norms start at one, biases at zero, and recurrent states forget at once, which would hide
    faults."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (tensor.dim() == 1 or name.endswith("_bias")):
            tensor += 0.2 * torch.randn_like(tensor) - 4 * name.endswith("A_log")
    return model.eval()


def scripted_model(*scripts, runner_up=None):
    """A real Llama whose next token depends only on its last one.

    In each script a token is followed by the next. After any other token, all are about as likely.
    `runner_up` comes second after every token.
    """
    sizes = {"hidden_size": VOCAB, "num_attention_heads": 2, "head_dim": 8, "num_hidden_layers": 1}
    model = random_model(model_type="llama", max_position_embeddings=32768, **sizes)
    for name, parameter in model.named_parameters():
        parameter.data.fill_("norm" in name)
    model.model.embed_tokens.weight.data = torch.eye(VOCAB)
    following = {}
    for token, successor in (pair for script in scripts for pair in pairwise(script)):
        assert following.setdefault(token, successor) == successor, "the scripts conflict"
        model.lm_head.weight.data[successor, token] = 4
    if runner_up is not None:
        model.lm_head.weight.data[runner_up].clamp_(min=2)
    return model


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder
