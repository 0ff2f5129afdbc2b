"""Times contenders in turn on the same work, so that the machine's drift touches all alike."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

# By name. Each returns one result for each request.
Contenders = Mapping[str, Callable[[], Sequence[Any]]]
Entrants = Callable[[int], Contenders]  # given a round's seed


def race(title: str, entrants: Entrants, rounds: int) -> list[dict[str, Any]]:
    """One row a contender. The first is the reference for `ratio` and `agreement`.

    `ratio` is a contender's median time over the first's. `agreement` is the share of requests
    for which it gave the same result.
    """
    seconds: dict[str, list[float]] = {}
    same: dict[str, list[bool]] = {}
    for seed in range(1, rounds + 1):
        expected = None
        for name, run in entrants(seed).items():
            print(
                f"{title}, round {seed} of {rounds}: {name} ...",
                end=" ",
                file=sys.stderr,
                flush=True,
            )
            start = time.perf_counter()
            results = run()
            seconds.setdefault(name, []).append(time.perf_counter() - start)
            print(f"{seconds[name][-1]:.2f} s", file=sys.stderr)
            expected = expected or results
            same.setdefault(name, []).extend(a == b for a, b in zip(results, expected, strict=True))

    reference = statistics.median(next(iter(seconds.values())))
    return [
        {
            "contender": name,
            "seconds": statistics.median(times),
            "rounds": times,
            "ratio": statistics.median(times) / reference,
            "agreement": statistics.mean(same[name]),
        }
        for name, times in seconds.items()
    ]
