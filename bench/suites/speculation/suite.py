"""`volery bench speculation`: two engines on one model, which take steps in turn."""

import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from statistics import fmean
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

_ANSWER_TOKENS = 192


class _Run:
    """An engine with a clock of its own."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.decoding_s = engine, 0.0
        self.seconds: list[float] = []  # for each work
        self.tokens: dict[str, list[int]] = {}

    def begin(self, requests: list[Request]) -> None:
        self.seconds.append(0)
        self.tokens = {}
        for request in requests:
            self.engine.add(request)

    def step(self) -> None:
        start = time.perf_counter()
        outputs = self.engine.step()
        self.seconds[-1] += (seconds := time.perf_counter() - start)
        self.decoding_s += seconds * bool(self.tokens)
        for output in outputs:
            self.tokens.setdefault(output.request_id, []).extend(output.token_ids)


class Speculation:
    """No work is given twice, since earlier answers would be drafts for it."""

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

        def work(question: str) -> list[Request]:
            chat = [{"role": "user", "content": question}]
            prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            return [Request(name, prompt["input_ids"], params)]

        return self._race(name, map(work, questions))

    def compare(self, rounds: int) -> list[Report]:
        """Greedy answers to random tokens soon repeat themselves, and hot ones never do."""

        def work(name: str, params: SamplingParams, seed: int) -> list[Request]:
            draws = Draws(self._model.config.vocab_size, f"{name} {params} {seed}", self._scale)
            own = getattr(synthetic, name)(draws)
            return [
                Request(str(i), prompt, replace(params, max_tokens=length, seed=1000 * seed + i))
                for i, (prompt, length) in enumerate(
                    zip(own.prompts, own.output_lengths, strict=True)
                )
            ]

        ways = {"greedy": GREEDY, "hot": SamplingParams(temperature=1.5, ignore_eos=True)}
        return [
            self._race(f"{name}, {way}", (work(name, params, seed) for seed in range(rounds)))
            for name in ("chat", "shared", "single")
            for way, params in ways.items()
        ]

    def _race(self, name: str, works: Iterable[list[Request]]) -> Report:
        """The one that has had less time takes the next step, so both meet the same machine."""
        before, plain, guessing = self._guessing.usage(), _Run(self._plain), _Run(self._guessing)
        same: list[bool] = []
        for requests in works:
            for run in (plain, guessing):
                run.begin(requests)
            while busy := [run for run in (plain, guessing) if run.engine.busy]:
                min(busy, key=lambda run: run.seconds[-1]).step()
            same += [plain.tokens[x.id] == guessing.tokens[x.id] for x in requests]
            times = f"{plain.seconds[-1]:.2f} s without, {guessing.seconds[-1]:.2f} s with"
            print(f"{name}: {times}", file=sys.stderr)
        after = self._guessing.usage()
        return {
            "work": name,
            "plain_s": sum(plain.seconds),
            "speedup": sum(plain.seconds) / sum(guessing.seconds),
            "decoding_speedup": plain.decoding_s / guessing.decoding_s
            if guessing.decoding_s
            else 1,
            "drafted": after.draft_tokens - before.draft_tokens,
            "accepted": after.accepted_draft_tokens - before.accepted_draft_tokens,
            "agreement": fmean(same),
        }


def as_table(report: Report) -> Table:
    headers = "plain", "speedup", "after the first token", "drafted", "accepted", "same"
    table = Table("work", *headers, box=None, pad_edge=False)
    cells = "{work}|{plain_s:.1f} s|{speedup:.2f}|{decoding_speedup:.2f}"
    cells += "|{drafted:,}|{accepted:,}|{agreement:.0%}"
    for row in report["rows"]:
        table.add_row(*cells.format(**row).split("|"))
    return table
