"""Runs each kind of workload on Volery's engine, and as static batches on the same kernels."""

from dataclasses import replace

from volery.bench.workloads.synthetic import (
    GREEDY,
    LABELS,
    BeamSearch,
    Generation,
    Ranking,
    Workload,
)
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine

Tokens = list[list[int]]


def run(engine: Engine, work: Workload) -> Tokens:
    match work:
        case Generation():
            return generate(engine, work.prompts, work.output_lengths)
        case Ranking():
            prompts = [work.prefix + candidate for candidate in work.candidates]
            params = SamplingParams(
                temperature=0, max_tokens=1, logit_bias=dict.fromkeys(LABELS, 100)
            )
            return [output.token_ids for output in engine.generate(prompts, params)]
        case BeamSearch():
            return _beam_search(engine, work)


def static_batches(engine: Engine, work: Generation, slots: int, padded: bool) -> Tokens:
    """A batch starts only when the one before has ended.

    If `padded`, finished rows go on being computed until the longest ends; if not, they drop out.
    """
    results = []
    for first in range(0, len(work.prompts), slots):
        lengths = work.output_lengths[first : first + slots]
        computed = [max(lengths)] * len(lengths) if padded else lengths
        rows = generate(engine, work.prompts[first : first + slots], computed)
        results += [row[:length] for row, length in zip(rows, lengths, strict=True)]
    return results


def generate(
    engine: Engine, prompts: Tokens, lengths: list[int], sampling: SamplingParams = GREEDY
) -> Tokens:
    params = [replace(sampling, max_tokens=length) for length in lengths]
    return [output.token_ids for output in engine.generate(prompts, params)]


def _beam_search(engine: Engine, work: BeamSearch) -> Tokens:
    """One request for each beam at each step, which is all that a general engine offers."""
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=work.width)
    beams: list[tuple[float, list[int]]] = [(0.0, [])]
    for _ in range(work.steps):
        outputs = engine.generate([work.prompt + tokens for _, tokens in beams], params)
        longer = [
            (score + (option.logprob or 0), [*tokens, option.token_id])
            for (score, tokens), output in zip(beams, outputs, strict=True)
            for option in output.logprobs[0].top
        ]
        beams = sorted(longer, reverse=True)[: work.width]
    return [tokens for _, tokens in beams]
