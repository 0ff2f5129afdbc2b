"""`volery bench engine`: the bare engine beside transformers, and beside static batching."""

import resource
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from rich.table import Table

from volery.bench.baselines import on_transformers
from volery.bench.flags import load
from volery.bench.harness import on_engine
from volery.bench.harness.machine import describe_machine
from volery.bench.harness.race import Contenders, race
from volery.bench.suites.engine.sampling import host_cost
from volery.bench.workloads.synthetic import BATCHING_SLOTS, WORKLOADS, Draws, Workload, batching
from volery.common.text.vocabulary import Vocabulary
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine
from volery.workers.options import EngineOptions

# Room for every workload, and small enough to fill. Answers to random tokens are easy to guess.
_OPTIONS = EngineOptions(kv_tokens=16384, speculate="off")
_SAMPLER = (
    "sampling {sequences} sequences takes the host {with_penalties_ms:.2f} ms a step with "
    "penalties, and {without_penalties_ms:.2f} without"
)


def run_benchmark(model: str, names: Sequence[str], rounds: int, scale: float) -> dict[str, Any]:
    """`scale` shrinks every length, for a quick look; only a scale of 1 gives the stated work."""
    _, loaded, peer = load(model)
    engine = Engine(loaded.decoder, loaded.vocabulary, _OPTIONS)
    decoder = engine.runner.decoder
    vocab, kernels = decoder.config.vocab_size, decoder.kernels
    report = {
        "model": model,
        "scale": scale,
        "machine": describe_machine(kernels.device) | {"kernels": kernels.name},
        "memory": _peak_memory(engine),  # first, while the process holds nothing else
    }

    def beside_static(seed: int, scale: float) -> Contenders:
        work = batching(Draws(vocab, seed, scale))

        def fresh() -> Engine:  # all three get the same prompts, so each needs its own cache
            options = replace(_OPTIONS, max_running=BATCHING_SLOTS)
            return Engine(decoder, Vocabulary.without_text(vocab), options)

        static = partial(on_engine.static_batches, work=work, slots=BATCHING_SLOTS)
        return {
            "volery": partial(on_engine.run, fresh(), work),
            "static, padded": partial(static, fresh(), padded=True),
            "static, finished rows dropped": partial(static, fresh(), padded=False),
        }

    def entrants(name: str, seed: int, scale: float = scale) -> Contenders:
        if name == "batching":
            return beside_static(seed, scale)
        work = WORKLOADS[name](Draws(vocab, f"{name} {seed}", scale))
        return beside_transformers(engine, peer(), work)

    results = {}
    for name in names:
        print(f"{name}: warming up", file=sys.stderr)
        for warm_up in entrants(name, 0, scale / 32).values():
            warm_up()
        results[name] = race(name, partial(entrants, name), rounds)
    return report | {"workloads": results, "sampler": host_cost(kernels)}


def beside_transformers(engine: Engine, peer: Any, work: Workload) -> Contenders:
    return {"volery": partial(on_engine.run, engine, work), **on_transformers.modes(peer, work)}


def _peak_memory(engine: Engine) -> dict[str, int]:
    """This process's peak, loading included, with the pool full and after the dearest steps."""
    for layer in engine.runner.cache.layers:
        layer.zero_()
    decoder = engine.runner.decoder
    ids = Draws(decoder.config.vocab_size, seed=-1).ids(min(2048, engine.limits.max_length - 4))
    engine.generate([ids], SamplingParams(max_tokens=1, prompt_logprobs=20))
    everything = SamplingParams(max_tokens=4, n=128, top_p=0.9, logprobs=20, ignore_eos=True)
    engine.generate([ids[:1], ids[1:2]], everything)

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    if decoder.on_gpu:
        peak = torch.cuda.max_memory_reserved()
    pool = engine.runner.cache.nbytes
    return {"peak_bytes": peak, "weight_bytes": decoder.weight_bytes, "pool_bytes": pool}


def as_table(report: dict[str, Any]) -> Table:
    peak, weights, pool = (size / 1e9 for size in report["memory"].values())
    table = Table(
        *("workload", "contender", "seconds", "Volery's lead", "same tokens"),
        caption=f"peak memory {peak:.2f} GB = weights {weights:.2f} + pool {pool:.2f} + "
        f"{peak - weights - pool:.2f}\n{_SAMPLER.format(**report['sampler'])}",
        box=None,
    )
    for name, rows in report["workloads"].items():
        for row in rows:
            first = row is rows[0]
            against = ("", "") if first else (f"{row['ratio']:.2f}x", f"{row['agreement']:.0%}")
            table.add_row(name * first, row["contender"], f"{row['seconds']:.2f}", *against)
    return table
