"""The pipelines that a reranker or an embedding checkpoint gets without a pipeline file."""

import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from volery.common.hub import find_model
from volery.common.pipelines import prompts
from volery.common.sentence_model import read_sentence_model
from volery.common.text.tokenizer import load_tokenizer
from volery.common.userfiles import read_json
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Task = Literal["generate", "rerank", "embed"]
RerankPrompt = Literal["auto", "template", "qwen3", "pair", "question"]

MAX_ITEMS, MAX_TOKENS, MAX_TOTAL_TOKENS = 128, 8192, 16_384

_POOLINGS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
# A classifier's output, by its problem_type or by the class of its activation.
_OUTPUTS = {
    "single_label_classification": "probability",
    "multi_label_classification": "sigmoid",
    "regression": "logit",
    "Sigmoid": "sigmoid",
    "Identity": "logit",
}


class Source:
    """A model's small files. Its config.json must have been checked."""

    def __init__(self, name: str, pin: str | None = None, chat_template: str | None = None) -> None:
        self.name, self._chat_template = name, chat_template
        self.folder = find_model(pin or name, weights=False)
        self.config = read_json(self.folder / "config.json")
        self.sentence = read_sentence_model(self.folder)
        self.architecture = str((self.config.get("architectures") or ["ForCausalLM"])[0])
        self.classifies = self.architecture.endswith("ForSequenceClassification")
        self.last_name = Path(name.partition("@")[0] if pin and "@" in pin else name).name.lower()

    @cached_property
    def tokenizer(self) -> "PreTrainedTokenizerFast":
        tokenizer = load_tokenizer(self.folder)
        tokenizer.chat_template = self._chat_template or tokenizer.chat_template
        return tokenizer

    @property
    def is_qwen3_reranker(self) -> bool:
        """Its first release has no file that tells it from a chat model, only this exact name."""
        released = re.fullmatch(r"qwen3-reranker-[\d.]+b(-seq-cls)?", self.last_name)
        return bool(released) and self.config.get("model_type") == "qwen3"


def task_of(model: Source, role_is_given: bool = False) -> Task:
    """What a checkpoint is for, by its files. A name that suggests otherwise only makes it ask,
    unless a setting has given the model a role already."""
    if model.classifies or model.sentence.cross_encoder:
        return "rerank"
    if model.sentence.pooling or not model.architecture.endswith("ForCausalLM"):
        return "embed"
    if model.is_qwen3_reranker or prompts.takes_pairs(model.tokenizer):
        return "rerank"
    if not role_is_given and (hint := re.search("rerank|embed", model.last_name)):
        raise SetupError(
            f"the files of {model.name} are those of a model that generates, but its name suggests "
            f"otherwise: give --task {hint[0]} or --task generate"
        )
    return "generate"


def reranker(model: Source | str, served: bool, form: RerankPrompt = "auto") -> PipelineSpec:
    model = Source(model) if isinstance(model, str) else model
    form, sentence = _prompt_form(model) if form == "auto" else form, model.sentence
    match form:
        case "template":
            prompt = prompts.templated_pair(
                model.tokenizer, sentence.prompt, sentence.template_variables
            )
        case "qwen3":
            prompt = prompts.QWEN3
        case "question":
            prompt = prompts.question(model.tokenizer)
        case _:
            separated = model.config.get("use_pad_token", model.config.get("use_sep_token"))
            prompt = prompts.pair(model.tokenizer, sentence.prompt, separated is not False)

    head: dict[str, Any]
    if model.classifies:
        head = _classifier_head(model)
    elif ids := sentence.label_ids:
        head = {"label_ids": ids, "output": "probability" if len(ids) > 1 else "sigmoid"}
    else:
        head = {"labels": ["Yes", "No"] if form == "question" else ["yes", "no"]}
    inputs: dict[str, Any] = {
        "query": "text",
        "documents": {"type": "texts", "max_items": MAX_ITEMS},
    }
    if prompt.instruction is not None:
        inputs["instruction"] = {"type": "text", "default": prompt.instruction}
    once = "".join(prompt.text).count("{documents}") == 1
    template = {"text": prompt.text, "add_special_tokens": prompt.add_special_tokens}
    template |= {"truncate": "documents"} if once else {}
    return _spec("reranker", model, served, inputs, template, {"kind": "score"} | head, "scores")


def _prompt_form(model: Source) -> RerankPrompt:
    """A wrong prompt gives scores that look fine and mean little, so it is never guessed."""
    if prompts.takes_pairs(model.tokenizer):
        return "template"
    if model.is_qwen3_reranker:
        return "qwen3"
    # Qwen3-Reranker has a chat model's files, and so have the classifiers that are made from it.
    may_be_qwen3s = (
        model.config.get("model_type") == "qwen3"
        and "<|im_start|>" in model.tokenizer.get_added_vocab()
    )
    if not may_be_qwen3s:
        if model.classifies:
            return "pair"
        if not model.sentence.cross_encoder and "rerank" not in model.last_name:
            return "question"
    raise SetupError(
        f"the files of {model.name} do not say how it takes a query and a document: give "
        "--rerank-prompt qwen3 (Qwen3-Reranker's prompt), pair (the two texts alone) or question "
        "(for an instruct model); or a --chat-template with the roles query and document; or "
        "write a pipeline file"
    )


def _classifier_head(model: Source) -> dict[str, Any]:
    config = model.config
    count = config.get("num_labels") or len(config.get("id2label") or ()) or 2
    if count > 2:
        raise SetupError(f"{model.name} has {count} labels; name the score in a pipeline file")
    older = config.get("sentence_transformers")
    stated = {
        "activation_fn": model.sentence.activation,
        "problem_type": config.get("problem_type"),
        "sentence_transformers": older.get("activation_fn") if isinstance(older, dict) else older,
        "sbert_ce_default_activation_function": config.get("sbert_ce_default_activation_function"),
    }
    output = "probability"
    if key := next((key for key, value in stated.items() if value), None):
        if (kind := str(stated[key]).rpartition(".")[2]) not in _OUTPUTS:
            raise SetupError(f"{model.name} has {key} {kind[:80]}; write a pipeline file for it")
        output = _OUTPUTS[kind]
    labels = ["irrelevant", "relevant"][-count:]
    return {"head": "classifier", "labels": labels, "label": "relevant", "output": output}


def embedder(model: Source | str, served: bool) -> PipelineSpec:
    """Prompted, pooled and normalised as its sentence-transformers files say; with none, as
    Qwen3's is."""
    model = Source(model) if isinstance(model, str) else model
    sentence = model.sentence
    if not (pooling := _POOLINGS.get(sentence.pooling or "lasttoken")):
        raise SetupError(
            f"{model.name} pools by {sentence.pooling}; only lasttoken and mean are supported"
        )
    if pooling == "mean" and sentence.prompt and not sentence.pools_prompt:
        raise SetupError(
            f"{model.name} has a default prompt and include_prompt false, which is not supported"
        )
    if sentence.uses_template:
        prompt = prompts.templated_input(
            model.tokenizer, sentence.prompt, sentence.template_variables
        )
    else:
        prompt = prompts.plain_input(sentence.prompt)
    template = {"text": prompt.text, "add_special_tokens": prompt.add_special_tokens}
    node = {"kind": "embed", "pooling": pooling, "normalize": sentence.normalizes}
    inputs = {"input": {"type": "texts", "max_items": MAX_ITEMS}}
    return _spec("embedder", model, served, inputs, template, node, "embeddings")


def _spec(
    name: str,
    model: Source,
    served: bool,
    inputs: object,
    template: dict[str, Any],
    node: dict[str, Any],
    output: str,
) -> PipelineSpec:
    from transformers import AutoConfig

    context = model.config.get("max_position_embeddings")
    context = context or AutoConfig.for_model(model.config["model_type"]).max_position_embeddings
    most = min(context, model.sentence.max_tokens or context, MAX_TOKENS)
    bounds = {"max_tokens": most, "max_total_tokens": MAX_TOTAL_TOKENS}
    nodes = {
        "prompts": {"kind": "template"} | template | bounds,
        "model": node | {"prompt": "prompts", "model": None if served else model.name},
    }
    values = {"name": name, "inputs": inputs, "nodes": nodes, "outputs": {output: "model"}}
    return parse_pipeline(values, Path.cwd() / f"built-in {name}")
