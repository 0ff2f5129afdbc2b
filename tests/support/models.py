"""Tiny checkpoints, written by transformers itself."""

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
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**TINY | values)).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms start at one and biases at zero, which would hide faults
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model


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
