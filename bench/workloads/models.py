"""Models with random weights, for machines that have no network."""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from volery.common.text.vocabulary import Vocabulary
from volery.workers.models.config import parse_config
from volery.workers.models.layers.stored import WeightSource
from volery.workers.models.loader import Model, load_network
from volery.workers.models.registry import FAMILIES
from volery.workers.models.tensors import as_llamas
from volery.workers.options import EngineOptions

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
QWEN3_1_7B = QWEN3_0_6B | {"hidden_size": 2048, "intermediate_size": 6144}
QWEN3_8B = QWEN3_0_6B | {
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "tie_word_embeddings": False,
}
QWEN3_5_0_8B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}
GEMMA3_1B: dict[str, Any] = {
    "model_type": "gemma3_text",
    "hidden_size": 1152,
    "intermediate_size": 6912,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "sliding_window": 512,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
# Two layers each of larger models. transformers' defaults give the other sizes.
QWEN3_MOE_LAYERS: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_hidden_layers": 2,
}
GPT_OSS_LAYERS: dict[str, Any] = {
    "model_type": "gpt_oss",
    "num_local_experts": 32,
    "num_hidden_layers": 2,
}
GEMMA4_LAYERS: dict[str, Any] = {"model_type": "gemma4_text", "num_hidden_layers": 2}
RANDOM_MODELS = {"random": QWEN3_0_6B, "random-hybrid": QWEN3_5_0_8B}  # by their names in a command
MINI_LM: dict[str, Any] = {
    "model_type": "bert",
    "vocab_size": 30522,
    "hidden_size": 384,
    "intermediate_size": 1536,
    "num_hidden_layers": 6,
    "num_attention_heads": 12,
}
MODERN_BERT: dict[str, Any] = {"model_type": "modernbert"}  # the defaults are the base model's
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
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    with device:
        config = AutoConfig.for_model(**shape)
        return AutoModelForCausalLM.from_config(config, dtype=_dtype_on(device)).eval()


def _dtype_on(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def random_encoder(shape: dict[str, Any], device: torch.device) -> tuple[Any, Model]:
    """transformers' model in float32, and the same weights on Volery's kernels."""
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    with device:
        peer = AutoModel.from_config(AutoConfig.for_model(**shape)).eval()
    family = FAMILIES[shape["model_type"]]
    tensors = {f"model.{as_llamas(name, family)}": x for name, x in peer.state_dict().items()}
    return peer, _model(shape, lambda name, _: tensors[name], device)


def model_of(peer: Any, shape: dict[str, Any]) -> Model:
    """The same weights on Volery's kernels."""
    tensors = peer.state_dict()
    return _model(shape, lambda name, _: tensors[name], peer.device)


def random_checkpoint(
    shape: dict[str, Any], device: torch.device, **options: Any
) -> tuple[Any, Model]:
    """A peer and a model, as each would load the same bfloat16 checkpoint."""
    peer = random_peer(shape, device)
    tensors = {name: x.copy_(x.bfloat16()) for name, x in peer.state_dict().items()}
    return peer, _model(shape, lambda name, _: tensors[name].bfloat16(), device, **options)


def random_model(shape: dict[str, Any], device: torch.device, **options: Any) -> Model:
    """Quicker than a peer's. It has the same type, so that the two share compiled graphs."""
    weights = random_weights(device)
    return _model(shape, lambda *named: weights(*named).to(_dtype_on(device)), device, **options)


def random_weights(device: torch.device) -> Callable[[str, tuple[int, ...]], torch.Tensor]:
    """Seeded by their names, and of the sizes that transformers starts a model with."""

    def weights(name: str, size: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        ones = torch.ones(size, dtype=torch.bfloat16, device=device)
        return ones if len(size) == 1 else ones.normal_(0, 0.02, generator=generator)

    return weights


def _model(
    shape: dict[str, Any], weights: WeightSource, device: torch.device, **options: Any
) -> Model:
    config = parse_config(dict(shape))
    network = load_network(
        config, weights, EngineOptions(device="cuda" if device.type == "cuda" else "cpu", **options)
    )
    return Model(network, weights, Vocabulary.without_text(config.vocab_size))
