"""`volery bench speculation`: two engines on one model, which take turns on the same work."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from statistics import fmean, median
from typing import Any

from rich.table import Table

from volery.bench.harness.machine import describe_machine
from volery.bench.workloads import synthetic
from volery.bench.workloads.synthetic import GREEDY, Draws
from volery.protos.api.errors import SetupError
from volery.protos.api.request import Request
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

Report = dict[str, Any]
Work = Callable[[Engine], list[list[int]]]

_ANSWER_TOKENS = 192


class Speculation:
    """No work is given twice, since earlier answers would be drafts for it. Only
    `decoding_speedup` leaves out the time to the first token."""

    def __init__(self, model: Model, speculate: str, scale: float) -> None:
        self._model, self._scale = model, scale
        options = EngineOptions(kv_tokens=8192)
        self._plain, self._guessing = (
            Engine(model.decoder, model.vocabulary, replace(options, speculate=x))
            for x in ("off", speculate)
        )
        self.machine = describe_machine(model.decoder.kernels.device)
        for engine in (self._plain, self._guessing):
            engine.generate([range(32)], replace(GREEDY, max_tokens=8))

    def answer(self, name: str, questions: list[str], temperature: float) -> Report:
        """One stream."""
        if not (tokenizer := self._model.tokenizer) or not tokenizer.chat_template:
            raise SetupError(f"the part {name} needs a model with a chat template")
        length = max(round(_ANSWER_TOKENS * self._scale), 2)
        params = SamplingParams(temperature=temperature, seed=0, max_tokens=length)

        decoding_s = {self._plain: 0.0, self._guessing: 0.0}

        def ask(question: str, engine: Engine) -> list[list[int]]:
            chat = [{"role": "user", "content": question}]
            prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            engine.add(Request(name, prompt["input_ids"], params))
            while not (outputs := engine.step()):
                pass
            start = time.perf_counter()
            while engine.busy:
                outputs += engine.step()
            decoding_s[engine] += time.perf_counter() - start
            return [[token for output in outputs for token in output.token_ids]]

        row = self._race(name, (partial(ask, question) for question in questions))
        return row | {"decoding_speedup": decoding_s[self._plain] / decoding_s[self._guessing]}

    def compare(self, rounds: int) -> list[Report]:
        """Greedy answers to random tokens soon repeat themselves, and hot ones never do."""

        def work(name: str, params: SamplingParams, seed: int) -> Work:
            draws = Draws(self._model.config.vocab_size, f"{name} {params} {seed}", self._scale)
            own = getattr(synthetic, name)(draws)
            each = [
                replace(params, max_tokens=length, seed=1000 * seed + i)
                for i, length in enumerate(own.output_lengths)
            ]
            return lambda engine: [x.token_ids for x in engine.generate(own.prompts, each)]

        ways = {"greedy": GREEDY, "hot": SamplingParams(temperature=1.5, ignore_eos=True)}
        return [
            self._race(f"{name}, {way}", (work(name, params, seed) for seed in range(rounds)))
            for name in ("chat", "shared", "single")
            for way, params in ways.items()
        ]

    def _race(self, name: str, works: Iterable[Work]) -> Report:
        engines, before = [self._plain, self._guessing], self._guessing.usage()
        seconds: dict[Engine, list[float]] = {engine: [] for engine in engines}
        same, tokens = [], 0
        for work in works:
            results = []
            for engine in engines:
                start = time.perf_counter()
                results.append(work(engine))
                seconds[engine].append(time.perf_counter() - start)
            engines.reverse()
            same += [a == b for a, b in zip(*results, strict=True)]
            tokens += sum(map(len, results[0]))
            times = ", ".join(f"{own[-1]:.2f} s" for own in seconds.values())
            print(f"{name}, without and with: {times}", file=sys.stderr)
        (plain, guessing), after = seconds.values(), self._guessing.usage()
        return {
            "work": name,
            "tokens": tokens,
            "plain_s": sum(plain),
            "speedup": sum(plain) / sum(guessing),
            "median_speedup": median(a / b for a, b in zip(plain, guessing, strict=True)),
            "drafted": after.draft_tokens - before.draft_tokens,
            "accepted": after.accepted_draft_tokens - before.accepted_draft_tokens,
            "agreement": fmean(same),
        }


def as_table(report: Report) -> Table:
    headers = "tokens", "plain", "speedup", "median", "drafted", "accepted", "same", "decoding"
    table = Table("work", *headers, box=None, pad_edge=False)
    cells = "{work}|{tokens:,}|{plain_s:.1f} s|{speedup:.2f}|{median_speedup:.2f}"
    cells += "|{drafted:,}|{accepted:,}|{agreement:.0%}"
    for row in report["rows"]:
        decoding = f"{row['decoding_speedup']:.2f}" if "decoding_speedup" in row else ""
        table.add_row(*cells.format(**row).split("|"), decoding)
    return table
