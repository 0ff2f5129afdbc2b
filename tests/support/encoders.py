"""Tiny encoders, each with its family's kind of tokenizer, written by transformers itself."""

import json
import string

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

from support.models import TINY, byte_tokenizer
from support.pipelines import data_file

MINI_LM, MS_MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"

_SIZES = {
    "vocab_size": 320,
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 130,
    "initializer_range": 0.25,
    "pad_token_id": 1,
}
_MODERN = _SIZES | {"num_hidden_layers": 4, "local_attention": 8, "initializer_range": 0.5}
_MODERN |= dict.fromkeys(["bos_token_id", "cls_token_id", "eos_token_id", "sep_token_id"], 2)
_BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
ENCODERS = {
    "bert": _SIZES | {"model_type": "bert"},
    "roberta": _SIZES | {"model_type": "roberta", "type_vocab_size": 1},
    "xlm-roberta": _SIZES | {"model_type": "xlm-roberta", "type_vocab_size": 1},
    "modernbert": _MODERN | {"model_type": "modernbert"},
    "modernbert, mean": _MODERN
    | _BIASES
    | {"model_type": "modernbert", "classifier_pooling": "mean", "intermediate_size": 50},
    "modernbert, silu": _MODERN
    | {"model_type": "modernbert", "hidden_activation": "silu", "classifier_activation": "silu"},
    "two-way qwen3": TINY | {"model_type": "qwen3", "head_dim": 16, "is_causal": False},
}


def _tokenizer(model_type):
    letters = string.ascii_lowercase + string.digits + string.punctuation
    if model_type == "qwen3":
        return byte_tokenizer()
    if "roberta" in model_type:
        special = ["<s>", "<pad>", "</s>", "<unk>"]
        pieces = [(x, 0.0) for x in special] + [(x, -3.0) for x in ("▁", "▁owl", "en", *letters)]
        backend = Tokenizer(models.Unigram(pieces, unk_id=3))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        pair, names = "<s> $A </s> </s> $B </s>", []
    else:
        special = ["[CLS]", "[PAD]", "[SEP]", "[UNK]"]
        pieces = [*special, "owl", *letters, *(f"##{x}" for x in letters)]
        backend = Tokenizer(models.WordPiece({x: i for i, x in enumerate(pieces)}))
        backend.normalizer, backend.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        pair, names = "[CLS] $A [SEP] $B:1 [SEP]:1", ["token_type_ids"] * (model_type == "bert")
    backend.add_special_tokens(special)
    backend.post_processor = processors.TemplateProcessing(
        f"{special[0]} $A {special[2]}", pair, [(special[0], 0), (special[2], 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=special[1],
        model_max_length=128,
        model_input_names=["input_ids", *names, "attention_mask"],
    )


def saved_encoder(folder, name, kind=AutoModel, **config):
    """transformers' model and tokenizer."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(**ENCODERS[name] | config)).eval()
    for parameter in model.parameters():
        parameter.data += (0.2 if parameter.dim() == 1 else 0.05) * torch.randn_like(parameter)
    tokenizer = _tokenizer(model.config.model_type)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def xquad(language="en"):
    """The paragraphs, and each question with its paragraph's number."""
    articles = json.loads(data_file(f"xquad/xquad.{language}.json").read_text())["data"]
    paragraphs = [x for article in articles for x in article["paragraphs"]]
    questions = [(qa["question"], i) for i, x in enumerate(paragraphs) for qa in x["qas"]]
    return [x["context"].strip() for x in paragraphs], questions
