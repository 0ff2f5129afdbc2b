"""Finds the highest request rate that keeps latency within limits, under open-loop load."""

import random
import statistics
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

# Sends a request at each of these times, in seconds from now, whether or not the others have been
# answered. Returns each one's latency, counted from when it was due.
Trial = Callable[[list[float]], list[float]]

_TRIALS = 7
_MOST_REQUESTS = 5000  # in a trial


class Limits(NamedTuple):
    mean_ms: float = 20
    p99_ms: float = 80
    seconds: float = 5  # of each trial


def highest_rate(trial: Trial, limits: Limits) -> dict[str, Any]:
    """Doubles the rate until a trial fails, then bisects. `best` is None if none passed.

    Arrivals are Poisson, and the same in every trial but for their pace.
    """
    trial([0.0])
    alone = statistics.median(trial([0.0])[0] for _ in range(3))
    trials: list[dict[str, Any]] = []
    passed, failed, best = 0.0, None, None
    for _ in range(_TRIALS if alone * 1e3 < limits.mean_ms else 0):
        rate = (passed + failed) / 2 if failed else 2 * passed or 0.5 / alone
        count = min(max(round(rate * limits.seconds), 2), _MOST_REQUESTS)
        draws = random.Random(0)
        times = list(accumulate(draws.expovariate(1) for _ in range(count)))
        latencies = sorted(trial([at * count / rate / times[-1] for at in times]))
        mean, p99 = 1e3 * statistics.mean(latencies), 1e3 * latencies[count * 99 // 100]
        print(f"  {rate:.2f} a second: mean {mean:.1f} ms, p99 {p99:.1f} ms", file=sys.stderr)
        trials.append({"requests_per_s": rate, "requests": count, "mean_ms": mean, "p99_ms": p99})
        if mean < limits.mean_ms and p99 < limits.p99_ms:
            passed, best = rate, trials[-1]
        else:
            failed = rate
    return {"limits": limits._asdict(), "alone_ms": 1e3 * alone, "best": best, "trials": trials}
