"""Writes the built-in pipelines. docs/embeddings.md lists their inputs."""

from pathlib import Path
from typing import Any

from volery.cluster.builtin import prompts
from volery.cluster.builtin.source import Source
from volery.cluster.settings import RerankPrompt
from volery.common.userfiles import blaming
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline

MAX_ITEMS, MAX_TOTAL_TOKENS = 128, 16_384

Keys = dict[str, Any]

_TEXTS = {"type": "texts", "max_items": MAX_ITEMS}
# A classifier's output, by its problem_type or by the class of its activation.
_OUTPUTS = {
    "single_label_classification": "probability",
    "multi_label_classification": "sigmoid",
    "regression": "logit",
    "Sigmoid": "sigmoid",
    "Identity": "logit",
}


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
            separated = model.values.get("use_pad_token", model.values.get("use_sep_token"))
            prompt = prompts.pair(model.tokenizer, sentence.prompt, separated is not False)

    head: dict[str, Any]
    if model.config.classifies or sentence.steps:
        head = _relevance_head(model)
    elif ids := sentence.label_ids:
        head = {"label_ids": list(ids), "output": "probability" if len(ids) > 1 else "sigmoid"}
    else:
        head = {"labels": ["Yes", "No"] if form == "question" else ["yes", "no"]}
    inputs: Keys = {"query": "text", "documents": _TEXTS}
    if prompt.instruction is not None:
        inputs["instruction"] = {"type": "text", "default": prompt.instruction}
    cut = ["documents"] if model.config.causal else ["query", "documents"]
    template = _template(model, prompt, inputs, cut, truncate_to=-1, truncate_value_to=0)
    outputs = {"scores": "model", "log_odds": "model.logit"}
    return _spec("reranker", model, served, inputs, template, {"kind": "score"} | head, outputs)


def _prompt_form(model: Source) -> RerankPrompt:
    """A wrong prompt gives scores that look fine and mean little, so it is never guessed."""
    if prompts.takes_pairs(model.tokenizer):
        return "template"
    if not model.config.causal:
        return "pair"
    if model.is_qwen3_reranker:
        return "qwen3"
    # Qwen3-Reranker has a chat model's files, and so have the classifiers that are made from it.
    may_be_qwen3s = (
        model.values.get("model_type") == "qwen3"
        and "<|im_start|>" in model.tokenizer.get_added_vocab()
    )
    if not may_be_qwen3s:
        if model.config.classifies or model.sentence.steps:
            return "pair"
        if not model.sentence.cross_encoder and "rerank" not in model.last_name:
            return "question"
    raise SetupError(
        f"the files of {model.name} do not say how it takes a query and a document: give "
        "--rerank-prompt qwen3 (Qwen3-Reranker's prompt), pair (the two texts alone) or question "
        "(for an instruct model); or a --chat-template with the roles query and document; or "
        "write a pipeline file"
    )


def _relevance_head(model: Source) -> Keys:
    widths = [x.width for x in model.sentence.steps if x.width] or [model.config.layer.hidden]
    if (count := len(model.config.labels) if model.config.classifies else widths[-1]) > 2:
        raise SetupError(f"{model.name} has {count} labels; name the score in a pipeline file")
    labels = ["irrelevant", "relevant"][-count:]
    output = _output(model, count, heeds_problem_type=count > 1 or model.config.causal)
    return {"head": "classifier", "labels": labels, "label": "relevant", "output": output}


def _output(model: Source, num_labels: int, heeds_problem_type: bool = True) -> str:
    """Training leaves two things that say nothing: "regression" for a cross-encoder's one label,
    and the identity as the activation of several."""
    config = model.values
    older = config.get("sentence_transformers")
    stated = {
        "activation_fn": model.sentence.activation,
        "sentence_transformers": older.get("activation_fn") if isinstance(older, dict) else older,
        "sbert_ce_default_activation_function": config.get("sbert_ce_default_activation_function"),
        "problem_type": heeds_problem_type and config.get("problem_type"),
    }
    for key, value in stated.items():
        kind = str(value).rpartition(".")[2]
        if not value or (kind == "Identity" and num_labels > 1):
            continue
        if kind not in _OUTPUTS:
            raise SetupError(f"{model.name} has {key} {kind[:80]}; write a pipeline file for it")
        return _OUTPUTS[kind]
    return "probability"


def classifier(model: Source | str, served: bool) -> PipelineSpec:
    model = Source(model) if isinstance(model, str) else model
    inputs: Keys = {"input": _TEXTS}
    template = _template(model, prompts.plain_input(""), inputs, ["input"], truncate_to=0)
    output = _output(model, len(model.config.labels))
    node = {"kind": "score", "head": "classifier", "output": output}
    outputs = {"labels": "model.label", "probabilities": "model.all", "logits": "model.logits"}
    return _spec("classifier", model, served, inputs, template, node, outputs)


def embedder(model: Source | str, served: bool) -> PipelineSpec:
    """Prompted, pooled and normalised as its sentence-transformers files say. With none, an encoder
    is used as that library would use it, and a decoder as Qwen3's is."""
    model = Source(model) if isinstance(model, str) else model
    sentence, inputs = model.sentence, dict[str, Any](input=_TEXTS)
    with blaming(f"{model.name}: "):
        pooling = sentence.pooling
    hides_prompt = pooling != "last" and not sentence.pools_prompt
    if hides_prompt and sentence.prompt:
        raise SetupError(
            f"{model.name} has a default prompt and include_prompt false, which is not supported"
        )
    if sentence.uses_template:
        prompt = prompts.templated_input(
            model.tokenizer, sentence.prompt, sentence.template_variables
        )
    elif sentence.prompts and not hides_prompt:
        choices = {"": sentence.prompt, **sentence.prompts}
        inputs["prompt_name"] = {"type": "text", "choices": choices, "default": ""}
        prompt = prompts.Prompt(["{prompt_name}{input}"], add_special_tokens=True)
    else:
        prompt = prompts.plain_input(sentence.prompt)
    template = _template(model, prompt, inputs, ["input"], truncate_to=0)
    normalizes = sentence.normalizes if sentence.has_modules else model.config.causal
    node: Keys = {"kind": "embed", "pooling": pooling}
    node |= _per_request(inputs, normalize=int(normalizes), dimensions=0)
    return _spec("embedder", model, served, inputs, template, node, {"embeddings": "model"})


def _template(
    model: Source, prompt: prompts.Prompt, inputs: Keys, cut: list[str], **defaults: int
) -> Keys:
    return {
        "kind": "template",
        "text": prompt.text,
        "add_special_tokens": prompt.add_special_tokens,
        "max_tokens": model.sentence.token_limit(model.config.pipeline_context),
        "max_total_tokens": MAX_TOTAL_TOKENS,
        "truncate": [name for name in cut if "".join(prompt.text).count(f"{{{name}}}") == 1],
        **_per_request(inputs, **defaults, truncate_side="right"),
    }


def _per_request(inputs: Keys, **defaults: int | str) -> Keys:
    """Adds an input for each of these keys of a node, under the same name."""
    for key, default in defaults.items():
        inputs[key] = {"type": "text" if isinstance(default, str) else "number", "default": default}
    return {"per_request": {key: key for key in defaults}}


def _spec(
    name: str, model: Source, served: bool, inputs: Keys, template: Keys, node: Keys, outputs: Keys
) -> PipelineSpec:
    node = node | {"prompt": "prompts", "model": None if served else model.name}
    nodes = {"prompts": template, "model": node}
    values = {"name": name, "inputs": inputs, "nodes": nodes, "outputs": outputs}
    return parse_pipeline(values, Path.cwd() / f"built-in {name}")
