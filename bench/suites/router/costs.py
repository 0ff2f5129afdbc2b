"""The router's CPU time for each thing that it handles, and what a large fleet would need of it.

Each is the difference between two loads that differ in that thing. The router has many workers, as
placement and the index cost more then.
"""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import psutil

from volery.bench.suites.router.callers import PROMPT, GrpcCaller, HttpCaller
from volery.bench.suites.router.fake_worker import Pace
from volery.workers.serving.connections import gather_s

Report = dict[str, Any]
SetPace = Callable[[Pace], Awaitable[None]]

WORKERS = 256
_STREAMS, _REQUESTS, _SECONDS = 500, 1500, 4
_LONG_PROMPT = 100 * PROMPT

# The fleet that is planned for, in tokens. Its blocks are large, for the sake of the index.
_OUTPUT_TOKENS, _STREAM_TOKENS, _ANSWER, _PROMPT, _MISSES, _BLOCK = 1e6, 50, 500, 4000, 0.25, 64
_MOST_BUSY = 0.7  # of a core


async def measure(
    router: psutil.Process,
    fronts: Mapping[str, GrpcCaller | HttpCaller],
    set_pace: SetPace,
    workers: int,
    prompt_tokens: Callable[[str], int],
    scale: float,
) -> Report:
    """One round, in microseconds."""
    seconds, requests = max(_SECONDS * scale, 0.2), max(round(_REQUESTS * scale), 16)

    async def spent(pace: Pace, work: Callable[[], Awaitable[Any]]) -> tuple[float, float, Any]:
        """The router's CPU time, the time that passed, and the result."""
        await set_pace(pace)
        before, start = sum(router.cpu_times()[:2]), time.perf_counter()
        result = await work()
        return 1e6 * (sum(router.cpu_times()[:2]) - before), time.perf_counter() - start, result

    async def rate(pace: Pace) -> float:
        cpu, passed, _ = await spent(pace, lambda: asyncio.sleep(seconds))
        return cpu / passed

    resting, stepping, caching = Pace(1), Pace(0.05), Pace(0.05, blocks=32)
    idle, frames = await rate(resting), await rate(stepping)
    events = await rate(caching)
    frames_per_s = workers / stepping.step_s
    report = {
        "frame": (frames - idle) / (frames_per_s - workers),
        "cache_event": (events - frames) / (frames_per_s * 2 * caching.blocks),
    }

    async def streams(
        front: GrpcCaller | HttpCaller, prompt: str, tokens: int, count: int, turns: int
    ) -> int:
        """Returns the number of messages."""

        async def read() -> int:
            return sum([1 for _ in range(turns) async for _ in front.stream(prompt, tokens)])

        return sum(await asyncio.gather(*(read() for _ in range(count))))

    async def own_costs(front: GrpcCaller | HttpCaller) -> Report:
        async def each_request(prompt: str, turns: int) -> float:
            cpu, passed, count = await spent(resting, lambda: streams(front, prompt, 1, 16, turns))
            return (cpu - idle * passed) / count

        async def relaying(pace: Pace) -> tuple[float, int, int]:
            """The CPU time beyond requests and frames, the tokens and the messages."""
            count, tokens = (
                max(round(_STREAMS * scale), 2),
                round(seconds / pace.step_s) * pace.tokens,
            )
            cpu, passed, messages = await spent(
                pace, lambda: streams(front, PROMPT, tokens, count, 1)
            )
            return cpu - frames * passed - request * count, count * tokens, messages - count

        request = await each_request(PROMPT, requests // 16)
        longer = await each_request(_LONG_PROMPT, -(-requests // 64)) - request
        few, many = await relaying(stepping), await relaying(stepping._replace(tokens=32))
        determinant = many[1] * few[2] - few[1] * many[2]
        return {
            "request": request,
            "prompt_token": longer / (prompt_tokens(_LONG_PROMPT) - prompt_tokens(PROMPT)),
            "token": (many[0] * few[2] - few[0] * many[2]) / determinant,
            "message": (few[0] * many[1] - many[0] * few[1]) / determinant,
        }

    return {name: report | await own_costs(front) for name, front in fronts.items()}


def medians(rounds: Sequence[Report]) -> Report:
    """One round's differences can be wrong even in sign, if the machine's speed changed in it."""
    return {
        front: {name: statistics.median(x[front][name] for x in rounds) for name in own}
        for front, own in rounds[0].items()
    }


def estimate(costs: Mapping[str, float]) -> Report:
    """For WORKERS GPUs that write a million tokens a second. It is arithmetic, not a measurement.

    Every router's event loop pays for every worker's frames and cache events, and the rest divides.
    Tokenising is on other threads. A cost below 0 is noise, and then there is no estimate.
    """
    if min(costs.values()) < 0:
        return {"routers": None, "tokenising_cores": None}
    requests, streams = _OUTPUT_TOKENS / _ANSWER, _OUTPUT_TOKENS / _STREAM_TOKENS
    events = 2 * (requests * _PROMPT * _MISSES + _OUTPUT_TOKENS) / _BLOCK

    def busy(routers: int) -> float:
        period_s = gather_s(routers)
        divided = _OUTPUT_TOKENS * costs["token"] + requests * costs["request"]
        divided += streams / period_s * costs["message"]
        own = WORKERS / period_s * costs["frame"] + events * costs["cache_event"]
        return (own + divided / routers) / 1e6

    return {
        "routers": next((count for count in range(2, 1024) if busy(count) <= _MOST_BUSY), None),
        "tokenising_cores": requests * _PROMPT * costs["prompt_token"] / 1e6,
    }
