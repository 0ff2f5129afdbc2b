"""Finds the weights of a model node's head, in float32, and names its outputs."""

import re
from typing import TYPE_CHECKING, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from volery.common.heads import HeadSpec, HeadStep
from volery.common.sentence_model import SentenceModel
from volery.common.userfiles import blaming
from volery.kernels.quantised import map_rows, widened
from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.api.sampling import check_token_ids
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.models.config import ModelConfig
from volery.workers.models.loader import Model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Weights = dict[str, Tensor]  # a step's `weight` and `bias`, where it has them


class Head(NamedTuple):
    spec: HeadSpec
    weights: list[Weights]  # for each step

    def width(self, hidden: int) -> int:
        """Of its result."""
        return next((x.width for x in reversed(self.spec.steps) if x.width), hidden)


def embedding_head(node: schema.Embed, model: Model) -> Head:
    """Raises SetupError, with a message that starts with the key at fault."""
    pooling = choose_pooling(node.pooling, model.config, model.sentence)
    return _stored(HeadSpec(pooling, model.sentence.steps), model)


def scoring_head(node: schema.Score, model: Model, spec: PipelineSpec) -> Head:
    """Raises as `embedding_head` does."""
    config = model.config
    if node.head == "classifier":
        return _stored(_classifier(config, model.sentence), model)
    activation = node.activation
    if node.head == "labels":
        ids = _label_ids(node, config, model.tokenizer)
        head = model.weights(config.head_name, (config.vocab_size, config.layer.hidden))
        rows = _wide(widened(map_rows(head, lambda x: x[ids]))) / config.vocabulary.logit_divisor
        layers = [{"weight": rows}]
        if cap := config.vocabulary.logit_cap:
            layers = [
                {"weight": rows / cap},
                {"weight": cap * torch.eye(len(ids), device=rows.device)},
            ]
            activation = "tanh"
    else:
        layers = _read_layers(node, config, spec)
    steps: list[HeadStep] = []
    weights: list[Weights] = []
    for layer in layers:
        if steps:
            steps.append(HeadStep(str(activation)))
            weights.append({})
        steps.append(HeadStep("linear", width=len(layer["weight"])))
        weights.append(layer)
    pooling = choose_pooling(node.pooling, config, model.sentence)
    return Head(HeadSpec(pooling, tuple(steps)), weights)


def choose_pooling(
    chosen: schema.Pooling | None, config: ModelConfig, sentence: SentenceModel
) -> schema.Pooling:
    if config.causal:
        if chosen == "cls":
            raise SetupError("pooling: this model's first token sees no other, so cls is of no use")
        return chosen or "last"
    with blaming("pooling: "):
        return chosen or sentence.pooling or "mean"


def head_labels(
    node: schema.Score,
    config: ModelConfig,
    sentence: SentenceModel,
    tokenizer: "PreTrainedTokenizerFast | None",
    spec: PipelineSpec,
) -> list[str]:
    """Check the head, which takes none of the model's weights. Raises as `scoring_head` does."""
    if node.head == "labels":
        names = list(map(str, _label_ids(node, config, tokenizer)))
    elif node.head == "classifier":
        count = Head(_classifier(config, sentence), []).width(config.layer.hidden)
        names = list(config.labels if config.classifies else map(str, range(count)))
    else:
        names = list(map(str, range(len(_read_layers(node, config, spec)[-1]["weight"]))))
    if len(node.labels) not in (0, len(names)):
        raise SetupError(f"labels: there are {len(node.labels)}, for {len(names)} output(s)")
    return node.labels or names


def _classifier(config: ModelConfig, sentence: SentenceModel) -> HeadSpec:
    """A cross-encoder of sentence-transformers may have its head as modules."""
    if config.classifies:
        return config.classifier
    if sentence.cross_encoder and sentence.steps:
        return HeadSpec(choose_pooling(sentence.pooling, config, sentence), sentence.steps)
    raise SetupError(f"head: the model is a {config.architecture}, with no classifier")


def _stored(head: HeadSpec, model: Model) -> Head:
    weights = []
    for step, shapes in zip(head.steps, head.stored_shapes(model.config.layer.hidden), strict=True):
        with blaming("model: "):
            read = model.weights_of(step.folder)
            weights.append(
                {x.rpartition(".")[2]: _wide(widened(read(x, y))) for x, y in shapes.items()}
            )
    return Head(head, weights)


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


def _read_layers(node: schema.Score, config: ModelConfig, spec: PipelineSpec) -> list[Weights]:
    """A state dict of Linear layers, in the order of their names: 0, 2, 10, or fc1, fc2."""
    file, width = spec.beside(node.head), config.layer.hidden + len(node.features)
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
        layers.append({"weight": _wide(weight)} | ({} if bias is None else {"bias": _wide(bias)}))
        width = len(weight)
    if tensors or not layers:
        found = ", ".join(tensors) or "nothing"
        raise SetupError(f"head: {file} holds {found}; expected only weights and their biases")
    if len(layers) > 1 and not node.activation:
        raise SetupError(f"activation: is missing, and the head has {len(layers)} layers")
    return layers


def _wide(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True)
