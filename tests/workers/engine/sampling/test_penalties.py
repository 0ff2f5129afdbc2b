"""The table of penalties against their definitions, worked out afresh at each step."""

import random
from collections import Counter

import pytest
import torch

from volery.kernels.cpu.kernels import CpuKernels
from volery.kernels.reference import Kernels
from volery.workers import SamplingParams
from volery.workers.engine.sampling import penalties
from volery.workers.engine.sampling.penalties import Penalties, PenaltyTable

VOCABULARY, ROWS = 700, 4


def by_definition(logits, params, prompt, output):
    row, seen = logits.double(), list({*prompt, *output})
    factor = params.repetition_penalty
    row[seen] = torch.where(row[seen] > 0, row[seen] / factor, row[seen] * factor)
    for token, count in Counter(output).items():
        row[token] -= params.presence_penalty + params.frequency_penalty * count
    for token, bias in params.logit_bias.items():
        row[token] += bias
    return row.float()


def random_choice(draws):
    params = SamplingParams(
        repetition_penalty=draws.choice([1, 1.3, 0.7]),
        presence_penalty=draws.choice([0, 0.5]),
        frequency_penalty=draws.choice([0, -0.25]),
        logit_bias={token: draws.uniform(-5, 5) for token in range(draws.choice([0, 0, 9]))},
    )
    prompt = draws.choices(range(VOCABULARY), k=draws.choice([1, 30, 330]))
    return Penalties.of(params, prompt), params, prompt, []


@pytest.mark.parametrize("make", [CpuKernels, lambda: Kernels(torch.device("cpu"), torch.float32)])
@pytest.mark.parametrize("seed", range(3))
def test_choices_that_come_go_return_and_grow_get_their_own_penalties(make, seed):
    draws, table = random.Random(seed), PenaltyTable(make(), ROWS, VOCABULARY)
    choices = [random_choice(draws) for _ in range(3 * ROWS)]
    for _ in range(150):
        batch = draws.sample(choices, draws.randint(1, ROWS))
        logits = torch.randn(len(batch), VOCABULARY)
        expected = [by_definition(row, *x[1:]) for row, x in zip(logits, batch, strict=True)]
        table.apply(logits, [x[0] for x in batch])
        torch.testing.assert_close(logits, torch.stack(expected))
        for state, _, _, output in batch:
            for token in draws.choices(
                range(draws.choice([12, VOCABULARY])), k=draws.randint(0, 9)
            ):
                output.append(token)
                if state:
                    state.record(token)


def test_a_step_uploads_no_more_for_a_long_history_than_for_a_short(monkeypatch):
    sizes, upload = [], penalties.upload_together
    monkeypatch.setattr(
        penalties,
        "upload_together",
        lambda x, to: sizes.append([y.size for y in x]) or upload(x, to),
    )
    for length in (2, 600):
        table = PenaltyTable(CpuKernels(), ROWS, VOCABULARY)
        choice = Penalties(SamplingParams(repetition_penalty=2), range(length))
        for _ in range(2):
            table.apply(torch.zeros(1, VOCABULARY), [choice])
            choice.record(650)
    assert sizes[1] == sizes[3] != sizes[2]
