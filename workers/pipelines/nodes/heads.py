"""Finds the weights of a score node's head, in float32, and names its outputs."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.api.sampling import check_token_ids
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.models.config import ModelConfig
from volery.workers.models.loader import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

HeadLayer = tuple[Tensor, Tensor]  # [out, in] and [out]


class Head(NamedTuple):
    layers: list[HeadLayer]
    labels: list[str]


def load_head(node: schema.Score, model: Model, spec: PipelineSpec) -> Head:
    """Raises SetupError, with a message that starts with the key at fault."""
    config, k = model.config, model.decoder.kernels
    labels = head_labels(node, config, model.tokenizer, spec)
    if node.head == "labels":
        ids = torch.tensor(_label_ids(node, config, model.tokenizer), device=k.device)
        layers = [
            _linear(model.decoder.head.rows(k, ids).float() / config.vocabulary.logit_divisor)
        ]
    elif node.head == "classifier":
        layers = [_linear(model.weights("score.weight", (len(config.labels), config.layer.hidden)))]
    else:
        layers = _read_layers(spec.beside(node.head), config.layer.hidden)
    return Head(layers, labels)


def head_labels(
    node: schema.Score,
    config: ModelConfig,
    tokenizer: "PreTrainedTokenizerFast | None",
    spec: PipelineSpec,
) -> list[str]:
    """Check the head, which takes none of the model's weights. Raises as `load_head` does."""
    if node.head == "labels":
        names = list(map(str, _label_ids(node, config, tokenizer)))
    elif node.head == "classifier":
        if not config.classifies:
            raise SetupError(f"head: the model is a {config.architecture}, with no classifier")
        names = list(config.labels)
    else:
        layers = _read_layers(spec.beside(node.head), config.layer.hidden)
        if len(layers) > 1 and not node.activation:
            raise SetupError(f"activation: is missing, and the head has {len(layers)} layers")
        names = list(map(str, range(len(layers[-1][0]))))
    if len(node.labels) not in (0, len(names)):
        raise SetupError(f"labels: there are {len(node.labels)}, for {len(names)} output(s)")
    return node.labels or names


def _label_ids(
    node: schema.Score, config: ModelConfig, tokenizer: "PreTrainedTokenizerFast | None"
) -> list[int]:
    if not config.generates:
        raise SetupError(f"head: a {config.architecture} has no scores for label tokens")
    ids = list(node.label_ids)
    if not ids:
        if tokenizer is None:
            raise SetupError("labels: the model has no tokenizer, so give label_ids")
        for label in node.labels:
            tokens = tokenizer.encode(label, add_special_tokens=False, split_special_tokens=False)
            if len(tokens) != 1:
                raise SetupError(
                    f"labels: {label!r} is {len(tokens)} tokens, and must be one; choose another "
                    "word, try it with a space in front, or give label_ids"
                )
            ids += tokens
    try:
        check_token_ids("label_ids", ids, config.vocab_size)
    except InvalidRequest as error:
        raise SetupError(str(error)) from None
    return ids


def _read_layers(file: Path, width: int) -> list[HeadLayer]:
    """A state dict of Linear layers, in the order of their names: 0, 2, 10, or fc1, fc2."""
    try:
        tensors = load_file(file)
    except (SafetensorError, OSError) as error:
        raise SetupError(f"head: cannot read {file}: {error}") from None
    prefixes = [name.removesuffix("weight") for name in tensors if name.endswith("weight")]
    prefixes.sort(key=lambda x: re.sub(r"\d+", lambda number: number[0].zfill(9), x))
    layers = []
    for prefix in prefixes:
        weight, bias = tensors.pop(f"{prefix}weight"), tensors.pop(f"{prefix}bias", None)
        if weight.shape[1:] != (width,) or (bias is not None and bias.shape != weight.shape[:1]):
            raise SetupError(
                f"head: {prefix}weight in {file} has shape {tuple(weight.shape)}, where a linear "
                f"layer with {width} inputs should be; layers go in the order of their names"
            )
        layers.append(_linear(weight, bias))
        width = len(weight)
    if tensors or not layers:
        found = ", ".join(tensors) or "nothing"
        raise SetupError(f"head: {file} holds {found}; expected only weights and their biases")
    return layers


def _linear(weight: Tensor, bias: Tensor | None = None) -> HeadLayer:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return weight.to(torch.float32, copy=True), bias.to(torch.float32, copy=True)
