"""The pipelines that a reranker or an embedding checkpoint gets without a pipeline file."""

import json
import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from volery.protos.checkpoint import find_model, load_tokenizer, read_json
from volery.protos.errors import SetupError
from volery.protos.pipeline.spec import PipelineSpec, parse_pipeline
from volery.protos.userfiles import read_bytes

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Task = Literal["generate", "rerank", "embed"]

MAX_ITEMS, MAX_TOKENS, MAX_TOTAL_TOKENS = 128, 8192, 16_384

_QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_QWEN3_PROMPT = [  # as Qwen3-Reranker was trained, in three parts that are tokenised apart
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n",
    "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {documents}",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
]
_QUESTION = (
    "Question: {query}\nPassage: {documents}\n"
    "Does the passage answer the question? Reply Yes or No."
)


def task_of(model: str) -> Task:
    """What a checkpoint is for, by its architecture, its files and its name."""
    folder = find_model(model, weights=False)
    architecture = _architecture(folder)
    if architecture.endswith("Classification") or "reranker" in Path(model).name.lower():
        return "rerank"
    return "embed" if architecture.endswith("Model") or _modules(folder) else "generate"


def reranker(model: str, served: bool) -> PipelineSpec:
    """Qwen3-Reranker's own prompt; or a classifier's pair; or a question for an instruct model."""
    folder = find_model(model, weights=False)
    config = read_json(folder / "config.json")
    inputs: dict[str, Any] = {
        "query": "text",
        "documents": {"type": "texts", "max_items": MAX_ITEMS},
    }
    classifies = _architecture(folder).endswith("Classification")
    if config.get("model_type") == "qwen3" and "reranker" in Path(model).name.lower():
        text, head = _QWEN3_PROMPT, {"labels": ["yes", "no"]}
        inputs["instruction"] = {"type": "text", "default": _QWEN3_INSTRUCTION}
    elif classifies:
        text = _pair(load_tokenizer(folder))
    else:
        text, head = [_question(load_tokenizer(folder), model)], {"labels": ["Yes", "No"]}
    if classifies:
        count = len(config["id2label"]) if "id2label" in config else config.get("num_labels", 2)
        if count > 2:
            raise SetupError(f"{model} has {count} labels; name the score in a pipeline file")
        labels = ["irrelevant", "relevant"][-count:]
        head = {"head": "classifier", "labels": labels, "label": "relevant"}  # type: ignore[dict-item]
    template = {"text": text, "truncate": "documents", "add_special_tokens": False}
    node = {"kind": "score", "model": None if served else model, **head}
    return _spec("reranker", folder, inputs, template, node, "scores")


def embedder(model: str, served: bool) -> PipelineSpec:
    """Pooled and normalised as its sentence-transformers files say; with none, as Qwen3's is."""
    folder = find_model(model, weights=False)
    modules, pooling = _modules(folder), "last"
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise SetupError(f"{model} has a {min(others)} module, which is not supported")
    if "Pooling" in modules:
        config = read_json(folder / modules["Pooling"] / "config.json")
        flags = [name.removeprefix("pooling_mode_") for name, on in config.items() if on is True]
        mode = config.get("pooling_mode") or "+".join(x for x in flags if x != "include_prompt")
        if not (
            pooling := {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}.get(
                str(mode), ""
            )
        ):
            raise SetupError(
                f"{model} pools by {mode}; only the last token or the mean is supported"
            )
    node = {"kind": "embed", "model": None if served else model, "pooling": pooling}
    inputs = {"input": {"type": "texts", "max_items": MAX_ITEMS}}
    normalised = node | {"normalize": str(not modules or "Normalize" in modules)}
    return _spec("embedder", folder, inputs, {"text": "{input}"}, normalised, "embeddings")


def _spec(
    name: str,
    folder: Path,
    inputs: object,
    template: dict[str, Any],
    node: dict[str, Any],
    output: str,
) -> PipelineSpec:
    context = read_json(folder / "config.json").get("max_position_embeddings", MAX_TOKENS)
    bounds = {"max_tokens": min(context, MAX_TOKENS), "max_total_tokens": MAX_TOTAL_TOKENS}
    nodes = {
        "prompts": {"kind": "template"} | template | bounds,
        "model": node | {"prompt": "prompts"},
    }
    values = {"name": name, "inputs": inputs, "nodes": nodes, "outputs": {output: "model"}}
    return parse_pipeline(values, Path.cwd() / f"built-in {name}")


def _architecture(folder: Path) -> str:
    return str((read_json(folder / "config.json").get("architectures") or [""])[0])


def _modules(folder: Path) -> dict[str, str]:
    """The folder of each sentence-transformers module, by its kind."""
    if not (file := folder / "modules.json").exists():
        return {}
    try:
        return {x["type"].rpartition(".")[2]: x["path"] for x in json.loads(read_bytes(file))}
    except (ValueError, TypeError, KeyError) as error:
        raise SetupError(f"{file} is not a list of sentence-transformers modules") from error


def _pair(tokenizer: "PreTrainedTokenizerFast") -> list[str]:
    """The two texts with the special tokens that the tokenizer puts around a pair."""
    probe, parts = tokenizer.backend_tokenizer.encode("a", "b"), []
    for token, added, second in zip(
        probe.tokens, probe.special_tokens_mask, probe.sequence_ids, strict=True
    ):
        part = _literal(token) if added else "{documents}" if second else "{query}"
        if added or part not in parts:
            parts.append(part)
    return parts


def _question(tokenizer: "PreTrainedTokenizerFast", model: str) -> str:
    if not tokenizer.chat_template:
        raise SetupError(f"{model} is no reranker and has no chat template; write a pipeline file")
    mark = secrets.token_hex(8)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": mark}],
        add_generation_prompt=True,
        tokenize=False,
        enable_thinking=False,
    )
    return _literal(str(text)).replace(mark, _QUESTION)


def _literal(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
