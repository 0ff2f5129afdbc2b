"""What became of a trace's requests, simulated or live, and the figures that follow from it."""

import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from volery.bench.workloads.traces import Row


@dataclass(eq=False, slots=True)
class Outcome:
    """Times are in seconds from the start of the run."""

    row: Row
    arrived: float
    first_token: float = 0
    ended: float = 0
    cached_tokens: int = 0
    worker: str = ""  # empty if it was refused

    @property
    def ttft(self) -> float:
        return self.first_token - self.arrived

    @property
    def computed_tokens(self) -> int:
        return self.row.input_length - self.cached_tokens + self.row.output_length


def summarise(outcomes: list[Outcome], workers: Iterable[str]) -> dict[str, Any]:
    """A worker's load is the tokens that it computed. Some request must have been served."""
    served = [x for x in outcomes if x.worker]
    requests, tokens = Counter(x.worker for x in served), dict.fromkeys(workers, 0)
    for x in served:
        tokens[x.worker] = tokens.get(x.worker, 0) + x.computed_tokens
    ttfts = sorted(x.ttft for x in served)
    seconds = max(x.ended for x in served) - min(x.arrived for x in served)
    return {
        "requests": len(served),
        "refused": len(outcomes) - len(served),
        "hit_rate": hit_rate(served),
        "load_max_over_mean": max(tokens.values()) / statistics.fmean(tokens.values()),
        "ttft_mean_s": statistics.fmean(ttfts),
        "ttft_p50_s": ttfts[len(ttfts) // 2],
        "ttft_p99_s": ttfts[len(ttfts) * 99 // 100],
        "seconds": seconds,
        "requests_per_s": len(served) / seconds,
        "output_tokens_per_s": sum(x.row.output_length for x in served) / seconds,
        "by_worker": [
            {"id": name, "requests": requests[name], "computed_tokens": computed}
            for name, computed in tokens.items()
        ],
    }


def hit_rate(served: list[Outcome]) -> float:
    return sum(x.cached_tokens for x in served) / sum(x.row.input_length for x in served)
