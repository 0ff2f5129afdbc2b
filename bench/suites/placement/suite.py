"""`volery bench placement`: what a placement costs the router, and the memory of its index."""

import random
import statistics
import time
import tracemalloc
from array import array
from collections import deque
from typing import Any

from rich.table import Table

from volery.protos.api.sampling import ModelLimits
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import CacheChanges, Load, Welcome
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.index import PrefixIndex, WorkerIndex
from volery.router.scheduling.ticket import Demand, Ticket
from volery.router.scheduling.worker_view import WorkerView

_BLOCK, _PREFIXES, _HELD_BLOCKS = 16, 16, 1024
_SIZES = {
    "base": (256, 8000),
    "ten times the workers": (2560, 8000),
    "ten times the prompt": (256, 80_000),
}


class _Fleet:
    """Each worker holds a random part of four prefixes, and other blocks; each has some load."""

    def __init__(self, workers: int, tokens: int) -> None:
        self._draws = draws = random.Random(0)
        self._prefixes = [draws.choices(range(150_000), k=tokens) for _ in range(_PREFIXES)]
        chains = [reusable_hashes(b"", prefix, _BLOCK) for prefix in self._prefixes]
        self._dispatcher, self._open = Dispatcher(RouterOptions()), deque[Ticket]()
        limits = ModelLimits(150_000, 1 << 20, 1 << 20)
        for number in range(workers):
            view = WorkerView(
                str(number),
                Welcome(limits, {}, block_size=_BLOCK, step_tokens=8192),
                self._dispatcher.index,
            )
            held = [
                x for chain in draws.sample(chains, 4) for x in chain[: draws.randrange(len(chain))]
            ]
            stored = array("Q", held).tobytes() + draws.randbytes(8 * _HELD_BLOCKS)
            view.cache.apply(CacheChanges(0, stored, whole=True))
            view.load = Load(tokens_per_s=draws.uniform(0.9e5, 1.1e5))
            self._dispatcher.join(view)
        self._most_open = workers
        for _ in range(256):
            self.place()

    def place(self) -> float:
        """The seconds from a list of token ids to the request's being handed to its worker."""
        prompt = self._draws.choice(self._prefixes).copy()
        prompt[self._draws.randrange(len(prompt) // 2, len(prompt))] += 1
        start = time.perf_counter()
        hashes = reusable_hashes(b"", prompt, _BLOCK)
        ticket = Ticket(
            Demand(prompt_tokens=len(prompt), max_tokens=200, hashes=hashes, block_size=_BLOCK)
        )
        self._dispatcher.submit(ticket)
        seconds = time.perf_counter() - start
        self._open.append(ticket)
        if len(self._open) > self._most_open:
            self._dispatcher.end(self._open.popleft())
        return seconds


def run_benchmark(scale: float = 1) -> dict[str, Any]:
    """The sizes take turns, a hundred placements at a time."""
    sizes = {
        name: (max(round(workers * scale), 1), max(round(tokens * scale), 64))
        for name, (workers, tokens) in _SIZES.items()
    }
    fleets = {name: _Fleet(*size) for name, size in sizes.items()}
    times: dict[str, list[float]] = {name: [] for name in fleets}
    for _ in range(10):
        for name, fleet in fleets.items():
            times[name] += [fleet.place() for _ in range(100)]
    rows = [
        {
            "name": name,
            "workers": workers,
            "tokens": tokens,
            "ms": 1e3 * statistics.fmean(times[name]),
        }
        for name, (workers, tokens) in sizes.items()
    ]
    blocks = [max(round(count * scale), 1) for count in (10_000, 20_000, 38_400, 75_000)]
    return {"placements": rows, "bytes_per_block": list(map(_bytes_per_block, blocks))}


def _bytes_per_block(count: int) -> float:
    """After the pool has turned over twice, since a set's table keeps its deleted entries."""
    draws, size = random.Random(0), -(-count // 100)
    batches = [draws.randbytes(8 * size) for _ in range(300)]
    tracemalloc.start()
    index = WorkerIndex(PrefixIndex())
    for serial, stored in enumerate(batches):
        evicted = batches[serial - 100] if serial >= 100 else b""
        index.apply(CacheChanges(serial, stored, evicted, whole=not serial))
    used, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return used / len(index.held)


def as_table(report: dict[str, Any]) -> Table:
    table = Table("", "workers", "tokens", "ms", "ratio", box=None, caption_justify="left")
    for row in report["placements"]:
        ratio = row["ms"] / report["placements"][0]["ms"]
        sizes = (f"{row[key]:,}" for key in ("workers", "tokens"))
        table.add_row(row["name"], *sizes, f"{row['ms']:.3f}", f"{ratio:.1f}")
    memory = report["bytes_per_block"]
    table.caption = f"The index takes {min(memory):.0f} to {max(memory):.0f} bytes a cached block."
    return table
