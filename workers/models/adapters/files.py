"""Reads a LoRA adapter in PEFT's format, and checks all of it against its base model."""

import hashlib
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from volery.common.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, find_adapter
from volery.common.strictness import unsupported_options
from volery.common.userfiles import read_bytes, read_json
from volery.protos.api.errors import SetupError
from volery.protos.api.request import Adapter
from volery.workers.models.config import ModelConfig
from volery.workers.models.layers import contents
from volery.workers.models.layers.stored import Part
from volery.workers.models.tensors import OTHER_MEDIA, as_llamas

MAX_ADAPTER_BYTES = 8 << 30

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])(?:\.default)?\.weight")
# Each option that could change an answer, with the values that do not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "lora_bias": (False,),
    # The other initialisations change the base.
    "init_lora_weights": (True, False, "gaussian", "eva", "mica", "nora", "orthogonal"),
    "alora_invocation_tokens": (),
    "layer_replication": (),
    "target_parameters": (),
    "trainable_token_indices": (),
}
_VARIANT = re.compile(
    r"use_(?!rslora)\w+|(?!(astra|corda|eva|lora_ga|megatron|runtime)_)\w+_config"
)


class Factors(NamedTuple):
    """A product gains x @ down.T @ up. The adapter's scale is in `up`."""

    down: Tensor  # [rank, in]
    up: Tensor  # [rank, out]


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    digest: str
    layers: list[dict[str, list[Factors | None]]]  # for each part of each of a layer's `linears`
    rank: int  # the highest
    nbytes: int


def read_adapter(
    source: str, config: ModelConfig, max_rank: int, dtype: torch.dtype = torch.float32
) -> tuple[Adapter, AdapterWeights]:
    """`source` is a folder or a hub name. Raises SetupError."""
    folder, pinned = find_adapter(source)
    settings = _read_settings(folder / ADAPTER_CONFIG)
    if (file := folder / ADAPTER_WEIGHTS).stat().st_size > MAX_ADAPTER_BYTES:
        raise SetupError(f"{file} is over the limit of {MAX_ADAPTER_BYTES >> 30} GiB")
    digest, modules = hashlib.sha256(content := read_bytes(file)), {}
    for module, (down, up) in sorted(_read_pairs(file, content, config).items()):
        digest.update(f"{(scale := _scale(settings, module, len(down)))!r},".encode())
        scaled = down.to(dtype), (up.double() * scale).to(dtype)
        if not all(x.isfinite().all() for x in scaled):
            raise SetupError(f"{file}: {module} has numbers that are not finite in {dtype}")
        modules[as_llamas(f"{module}.weight", config.family)] = module, scaled
    used: set[str] = set()

    def factors_for(number: int, part: Part, columns: int) -> Factors | None:
        if (name := f"layers.{number}.{part.name}.weight") not in modules:
            return None
        used.add(name)
        module, (down, up) = modules[name]
        if (found := (len(up), down.shape[1])) != (part.stored_rows, columns):
            wanted = part.stored_rows, columns
            raise SetupError(f"{file} is for another model: {module} is {found}, not {wanted}")
        return Factors(down, part.own_rows(up).T.contiguous())

    layers = [
        {
            name: [factors_for(number, part, linear.columns) for part in linear.parts]
            for name, linear in contents.linears(layer).items()
        }
        for number, layer in enumerate(config.layers)
    ]
    for name in sorted(modules.keys() - used):
        if config.classifies or not re.fullmatch(config.family.spare_tensors, name):
            raise _not_a_layers_matrix(file, modules[name][0])
    if not (factors := [x for layer in layers for parts in layer.values() for x in parts if x]):
        raise SetupError(f"{file} adapts nothing that reads or writes text")
    if (rank := max(len(x.down) for x in factors)) > max_rank:
        raise SetupError(f"{file} has rank {rank}, and max_lora_rank is {max_rank}")
    nbytes = sum(x.down.nbytes + x.up.nbytes for x in factors)
    adapter = Adapter(pinned, digest.hexdigest()[:32])
    return adapter, AdapterWeights(adapter.digest, layers, rank, nbytes)


def _read_settings(file: Path) -> dict[str, Any]:
    settings = read_json(file)
    variants = {key: (False,) for key in settings if _VARIANT.fullmatch(key)}
    if problems := unsupported_options(str(file), settings, _NEUTRAL | variants):
        raise SetupError(f"{problems[0]}; merge the adapter into its model")
    return settings


def _read_pairs(
    file: Path, content: bytes, config: ModelConfig
) -> dict[str, tuple[Tensor, Tensor]]:
    """lora_A and lora_B, by PEFT's name for the module."""
    try:
        tensors = safetensors.torch.load(content)
    except (SafetensorError, KeyError) as error:  # the second is for a type that torch lacks
        raise SetupError(f"{file} is damaged or incomplete: {error}") from error
    found: dict[str, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if re.fullmatch(OTHER_MEDIA, as_llamas(name, config.family)):
            continue
        if not (match := _FACTOR.fullmatch(name)):
            raise _not_a_layers_matrix(file, name)
        if tensor.dim() != 2 or not tensor.is_floating_point():
            raise SetupError(f"{file}: {name} is not a matrix of floats")
        found.setdefault(match[1], {})[match[2]] = tensor
    for module, pair in found.items():
        if len(pair) < 2 or not 0 < len(pair["A"]) == pair["B"].shape[1]:
            raise SetupError(f"{file}: {module} needs a lora_A and a lora_B of one rank")
    return {module: (pair["A"], pair["B"]) for module, pair in found.items()}


def _scale(settings: dict[str, Any], module: str, rank: int) -> float:
    """The first pattern that matches the end of the module's name overrides the plain value."""

    def setting(key: str, patterns: str) -> Any:
        own = (settings.get(patterns) or {}).items()
        matching = (x for pattern, x in own if re.fullmatch(rf"(.*\.)?({pattern})", module))
        return next(matching, settings.get(key, 8))

    try:
        if (stated := setting("r", "rank_pattern")) != rank:
            raise SetupError(f"{module} has rank {rank}, and {ADAPTER_CONFIG} says {stated!r:.20}")
        divisor = math.sqrt(rank) if settings.get("use_rslora") else rank
        if math.isfinite(scale := setting("lora_alpha", "alpha_pattern") / divisor):
            return scale
    except (TypeError, AttributeError, OverflowError, re.error):
        pass
    raise SetupError(f"{ADAPTER_CONFIG}: lora_alpha, alpha_pattern or rank_pattern is malformed")


def _not_a_layers_matrix(file: Path, name: str) -> SetupError:
    return SetupError(
        f"{file} has {name[:200]}, which is not supported: an adapter may change the matrices of "
        "this model's layers, and not its embeddings, head or experts"
    )
