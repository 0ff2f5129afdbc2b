"""Models with random weights, for machines that have no network."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from volery.protos.vocabulary import Vocabulary
from volery.workers.engine.options import EngineOptions
from volery.workers.engine.startup import Model, load_decoder
from volery.workers.models.config import parse_config

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
TINY = QWEN3_0_6B | {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}


def random_peer(shape: dict[str, Any], device: torch.device) -> Any:
    """transformers' model with seeded random weights, in the type that Volery would compute in."""
    torch.manual_seed(0)
    with device:
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=dtype).eval()


def model_of(peer: Any, shape: dict[str, Any]) -> Model:
    """The same weights on Volery's kernels."""
    config, tensors = parse_config(dict(shape)), peer.state_dict()

    def weights(name: str, _: tuple[int, ...]) -> torch.Tensor:
        return tensors[name]

    decoder = load_decoder(config, weights, EngineOptions(device=peer.device.type))
    return Model(decoder, weights, Vocabulary.without_text(config.vocab_size))
