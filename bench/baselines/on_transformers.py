"""Runs each kind of workload on transformers, in every mode that could be its fastest."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    DynamicCache,
    GenerationConfig,
)

from volery.bench.workloads.synthetic import LABELS, BeamSearch, Generation, Ranking, Workload
from volery.common.hub import find_model
from volery.kernels.reference import Kernels

Tokens = list[list[int]]


def load(model: str, like: Kernels) -> Any:
    loaded: Any = AutoModelForCausalLM.from_pretrained(find_model(model), dtype=like.dtype)
    return loaded.to(like.device)


def modes(model: Any, work: Workload) -> dict[str, Callable[[], Tokens]]:
    """Where prompts share a prefix, the caller shares its KV by hand, which is far faster."""
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)  # no end-of-text
    runs: dict[str, Any]
    match work:
        case Ranking():
            runs = {"shared by hand": _rank_shared, "static": _rank_static}
        case BeamSearch():
            runs = {"shared by hand": _beam_search_shared, "beam search": _beam_search}
        case Generation(shared_tokens=0):
            runs = {"static": _static, "continuous": _continuous}
            if "linear_attention" in (getattr(model.config, "layer_types", None) or ()):
                del runs["continuous"]  # which refuses recurrent layers
        case Generation():
            runs = {"shared by hand": _shared_by_hand}
    return {f"transformers, {name}": partial(run, model, work) for name, run in runs.items()}


def _static(model: Any, work: Generation) -> Tokens:
    return _generate(model, work.prompts, work.output_lengths)


def _generate(model: Any, prompts: Tokens, lengths: list[int], **options: object) -> Tokens:
    width = max(map(len, prompts))
    ids = _tensor(model, [[0] * (width - len(p)) + p for p in prompts])
    mask = _tensor(model, [[0] * (width - len(p)) + [1] * len(p) for p in prompts])
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=max(lengths), **options)
    return [row[:n] for row, n in zip(rows[:, width:].tolist(), lengths, strict=True)]


def _continuous(model: Any, work: Generation) -> Tokens:
    """The CPU's settings are the best of those tried on `chat`; a GPU keeps the defaults."""
    tokens = sum(map(len, work.prompts)) + sum(work.output_lengths)
    page = 32
    on_cpu = ContinuousBatchingConfig(
        page_size=page,
        num_blocks=2 * (tokens // page + len(work.prompts)) + 8,
        max_batch_tokens=1024,
    )
    with model.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
        continuous_batching_config=on_cpu if model.device.type == "cpu" else None,
        warmup=False,
    ) as manager:
        ids = [
            manager.add_request(prompt, max_new_tokens=length)
            for prompt, length in zip(work.prompts, work.output_lengths, strict=True)
        ]
        done: dict[str, list[int]] = {}
        while len(done) < len(ids):
            result = manager.get_result(timeout=1)
            if (result and result.error) or not (result or manager.is_running()):
                raise RuntimeError(f"transformers' batching failed: {result and result.error}")
            if result and result.is_finished():
                done[result.request_id] = result.generated_tokens
    return [done[request] for request in ids]


def _shared_by_hand(model: Any, work: Generation) -> Tokens:
    results: dict[int, list[int]] = {}
    for prefix, members in work.groups().items():
        rows = _generate(
            model,
            [work.prompts[i] for i in members],
            [work.output_lengths[i] for i in members],
            **_prefix_cache(model, list(prefix), len(members)),
        )
        results.update(zip(members, rows, strict=True))
    return [results[i] for i in sorted(results)]


@torch.inference_mode()
def _rank_shared(model: Any, work: Ranking) -> Tokens:
    cache = _prefix_cache(model, work.prefix, len(work.candidates))
    output = model(_tensor(model, work.candidates), logits_to_keep=1, **cache)
    return output.logits[..., : len(LABELS)].argmax(-1).tolist()


@torch.inference_mode()
def _rank_static(model: Any, work: Ranking) -> Tokens:
    ids = _tensor(model, [work.prefix + candidate for candidate in work.candidates])
    return (
        model(ids, logits_to_keep=1, use_cache=False).logits[..., : len(LABELS)].argmax(-1).tolist()
    )


def _beam_search_shared(model: Any, work: BeamSearch) -> Tokens:
    return _beam_search(model, work, **_prefix_cache(model, work.prompt[:-1], work.width))


def _beam_search(model: Any, work: BeamSearch, **options: object) -> Tokens:
    """Unaided, `generate` computes the prompt once for each beam."""
    ids = _tensor(model, [work.prompt])
    rows = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=work.steps,
        num_beams=work.width,
        num_return_sequences=work.width,
        **options,
    )
    return rows[:, len(work.prompt) :].tolist()


@torch.no_grad()
def _prefix_cache(model: Any, prefix: list[int], copies: int) -> dict[str, Any]:
    """The prefix's KV for each row of a batch, under the name that this version takes it by."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    argument = {name: DynamicCache(config=model.config)}
    model(_tensor(model, [prefix]), logits_to_keep=1, **argument)
    argument[name].batch_repeat_interleave(copies)
    return argument


def _tensor(model: Any, rows: Tokens) -> Tensor:
    return torch.tensor(rows, device=model.device)
