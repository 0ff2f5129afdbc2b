"""The parts of `volery bench gpu` for KV tiers and for speculation."""

import tempfile
import time
from dataclasses import replace
from typing import Any

from volery.bench.suites.gpu.generation import device_of, scale_of, shape
from volery.bench.suites.speculation.suite import Speculation
from volery.bench.workloads.models import random_model
from volery.bench.workloads.synthetic import GREEDY, Draws
from volery.workers.engine.engine import Engine
from volery.workers.options import EngineOptions

Report = dict[str, Any]


def speculation(tiny: bool) -> Report:
    model = random_model(shape(tiny), device_of(tiny))
    return {"results": Speculation(model, "suffix", scale_of(tiny)).compare(rounds=2)}


def tiers(tiny: bool) -> Report:
    """A long prompt's first token: computed with no tier, computed and saved, and then loaded."""
    model = random_model(shape(tiny), device_of(tiny))
    draws = Draws(model.config.vocab_size, 0, scale_of(tiny))
    prompts = [draws.ids(12_000) for _ in range(3)]
    options = EngineOptions(kv_tokens=len(prompts[0]) + 64, cuda_graphs=False)

    def first_tokens(**settings: Any) -> Report:
        engine = Engine(model.decoder, model.vocabulary, replace(options, **settings))
        seconds, outputs = [], []
        for prompt in [*prompts, prompts[1]]:
            start = time.perf_counter()
            outputs += engine.generate([prompt], replace(GREEDY, max_tokens=1))
            seconds.append(time.perf_counter() - start)
            while engine.has_work:
                engine.step()
        engine.close()
        return {
            "first_s": seconds[1],
            "again_s": seconds[-1],
            "cached_tokens": outputs[-1].cached_tokens,
            "same_token": outputs[1].token_ids == outputs[-1].token_ids,
        }

    with tempfile.TemporaryDirectory() as folder:
        return {
            "none": first_tokens(),
            "host": first_tokens(host_kv_tokens=4 * len(prompts[0])),
            "disk": first_tokens(disk_kv=folder),
        }
