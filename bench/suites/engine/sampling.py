"""What sampling costs the host in each step, with the device's kernels left out."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from volery.bench.workloads.synthetic import SAMPLED, Draws
from volery.common.text.vocabulary import Vocabulary
from volery.kernels.reference import Kernels
from volery.protos.api.sampling import SamplingParams
from volery.workers.devices import DeviceEvent
from volery.workers.engine.sampling.sampler import Sampler, SamplingState

SEQUENCES, DISTINCT_TOKENS, _STEPS = 256, 1000, 100
_VOCABULARY = (
    1024  # small, as a CPU cannot tell torch's passes over the logits from the host's work
)


def host_cost(kernels: Kernels) -> dict[str, Any]:
    """The median step of a full batch, from the logits to each sequence's new state."""
    penalties = replace(SAMPLED, presence_penalty=0.1, frequency_penalty=0.1)
    return {
        "sequences": SEQUENCES,
        "distinct_tokens": DISTINCT_TOKENS,
        "with_penalties_ms": 1e3 * _step_seconds(kernels, penalties),
        "without_penalties_ms": 1e3
        * _step_seconds(kernels, replace(SAMPLED, repetition_penalty=1)),
    }


def _step_seconds(kernels: Kernels, params: SamplingParams) -> float:
    kernels, left_out = copy.copy(kernels), [0.0]

    def not_counted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.perf_counter()
            result = function(*args)
            left_out[0] += time.perf_counter() - start
            return result

        return call

    if kernels.device.type == "cpu":  # on a GPU these calls are launches, and are the host's work
        for name in ("penalize", "score_floor", "gumbel_argmax"):
            setattr(kernels, name, not_counted(getattr(kernels, name)))
    wait = not_counted(DeviceEvent.wait)
    sampler = Sampler(kernels, Vocabulary.without_text(_VOCABULARY), SEQUENCES)
    seeds = Draws(2**31, 0).ids(SEQUENCES)
    states = [SamplingState(params, range(DISTINCT_TOKENS), seed, 0) for seed in seeds]
    seconds = []
    for _ in range(_STEPS):
        logits = torch.randn(SEQUENCES, _VOCABULARY, device=kernels.device)
        left_out[0], start = 0, time.perf_counter()
        drawn = sampler.sample(logits, states)
        wait(DeviceEvent(kernels.device))
        for state, draw in zip(states, drawn.read(), strict=True):
            state.record(draw.token_id)
        seconds.append(time.perf_counter() - start - left_out[0])
    return statistics.median(seconds)
