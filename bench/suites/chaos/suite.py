"""`volery bench chaos`: seeded load while workers are killed and paused, and clients hang up.

Every answer is compared with that of an undisturbed run on the same cluster.
"""

import asyncio
import contextlib
import json
import random
import signal
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import psutil
from rich.table import Table

from volery.client import AsyncClient, VoleryError
from volery.protos.api.errors import SetupError

Report = dict[str, Any]

TIE = 1e-3
_CONCURRENCY, _HANG_UP_SHARE, _RECOVERY_S = 16, 0.05, 600
_SCHEMA = json.dumps({"type": "array", "items": {"type": "integer"}, "minItems": 4})
_KINDS: list[dict[str, Any]] = [
    {"temperature": 0, "ignore_eos": True},
    {"temperature": 0, "ignore_eos": True, "repetition_penalty": 1.3},
    {"top_p": 0.95, "ignore_eos": True},
    {"frequency_penalty": 0.5, "stop": ["ing ", "."]},
    {"json_schema": _SCHEMA},
]


@dataclass(eq=False)
class _Job:
    prompt: list[int]
    options: dict[str, Any]
    hangs_up: bool = False
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    worker: str = ""
    error: str = ""
    ended: bool = False
    longest_pause_s: float = 0


def _jobs(count: int, seed: int) -> list[_Job]:
    draws = random.Random(seed)
    prefixes = [draws.choices(range(16, 256), k=32) for _ in range(8)]
    return [
        _Job(
            draws.choice(prefixes) + draws.choices(range(16, 256), k=draws.randint(1, 8)),
            draws.choice(_KINDS) | {"seed": number, "max_tokens": draws.randint(8, 24)},
            draws.random() < _HANG_UP_SHARE,
        )
        for number in range(count)
    ]


class Chaos:
    def __init__(self, client: AsyncClient, cluster: psutil.Process) -> None:
        """Only processes that descend from `cluster` are ever signalled."""
        self._client, self._cluster = client, cluster
        self._places = asyncio.Semaphore(_CONCURRENCY)

    async def run(self, requests: int, kills: int, pauses: int, seed: int) -> Report:
        self._workers = len((await self._client.status()).workers)
        calm, disturbed = _jobs(requests, seed), _jobs(requests, seed)
        print("the undisturbed run", file=sys.stderr)
        await asyncio.gather(*(self._ask(job, may_hang_up=False) for job in calm))
        faults = [signal.SIGKILL] * kills + [signal.SIGSTOP] * pauses
        random.Random(seed).shuffle(faults)
        strikes = []
        for number, fault in enumerate(faults):
            print(f"fault {number + 1} of {len(faults)}: {fault.name}", file=sys.stderr)
            strikes.append(await self._disturb(disturbed[number :: len(faults)], fault))
        differing = [(a, b) for a, b in zip(calm, disturbed, strict=True) if _differ(a, b)]
        ties = sum([await self._is_tie(*pair) for pair in differing])
        return {
            "requests": requests,
            "hang_ups": sum(job.hangs_up for job in disturbed),
            "lost": [job.error for job in calm + disturbed if job.error],
            "ties": ties,
            "wrong": len(differing) - ties,
            "moves": (await self._client.status()).moves,
            "faults": strikes,
            "idle_after": await becomes_idle(self._client),
        }

    async def _disturb(self, jobs: list[_Job], fault: signal.Signals) -> Report:
        """Once all workers are back: send the jobs, and strike the worker of a young stream."""
        async with asyncio.timeout(_RECOVERY_S):
            while len((before := await self._client.status()).workers) < self._workers:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        own = {process.pid: process for process in self._cluster.children(recursive=True)}
        load = asyncio.gather(*(self._ask(job, may_hang_up=True) for job in jobs))
        while not (young := [x for x in jobs if x.tokens and not x.ended and not x.hangs_up]):
            if load.done():
                raise SetupError("the answers come too quickly to be disturbed; use a larger model")
            await asyncio.sleep(0.002)
        victim = own[next(x.pid for x in before.workers if x.id == young[0].worker)]
        victim.send_signal(fault)
        start = time.perf_counter()
        while not (moved := (await self._client.status()).moves > before.moves) and not load.done():  # noqa: ASYNC110
            await asyncio.sleep(0.005)
        placed_s = time.perf_counter() - start if moved else None
        await load
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.resume()
        pause_s = max(job.longest_pause_s for job in jobs)
        return {"signal": fault.name, "placed_anew_s": placed_s, "longest_pause_s": pause_s}

    async def _ask(self, job: _Job, may_hang_up: bool) -> None:
        stream, last = self._client.stream(job.prompt, **job.options), 0.0
        try:
            async with self._places, contextlib.aclosing(stream):
                async for piece in stream:
                    now = time.perf_counter()
                    job.longest_pause_s, last = max(job.longest_pause_s, now - (last or now)), now
                    job.tokens += piece.token_ids
                    job.text, job.worker = job.text + piece.text, piece.worker
                    if may_hang_up and job.hangs_up and len(job.tokens) > 2:
                        break
        except VoleryError as error:
            job.error = str(error)
        job.ended = True

    async def _is_tie(self, calm: _Job, disturbed: _Job) -> bool:
        """Whether a nudge within rounding makes either token win where the two first differ."""
        pairs = enumerate(zip(calm.tokens, disturbed.tokens, strict=False))
        if (at := next((i for i, (a, b) in pairs if a != b), None)) is None:
            return False
        for job in (calm, disturbed):
            options: Any = job.options | {"logit_bias": {job.tokens[at]: 2 * TIE}}
            nudged = await self._client.generate(job.prompt, **options)
            if nudged.token_ids[: at + 1] != job.tokens[: at + 1]:
                return False
        return True


def _differ(calm: _Job, disturbed: _Job) -> bool:
    if disturbed.hangs_up or disturbed.error:
        return calm.tokens[: len(disturbed.tokens)] != disturbed.tokens
    return (calm.tokens, calm.text) != (disturbed.tokens, disturbed.text)


async def becomes_idle(client: AsyncClient) -> bool:
    for _ in range(300):
        status = await client.status()
        held = (x.running + x.waiting + x.queued + x.kv_blocks_in_use for x in status.workers)
        if not (status.open_requests or any(held)):
            return True
        await asyncio.sleep(0.1)
    return False


def as_table(report: Report) -> Table:
    table = Table("fault", "placed anew after", "longest pause", box=None, caption_justify="left")
    for x in report["faults"]:
        placed = "nothing was left" if x["placed_anew_s"] is None else f"{x['placed_anew_s']:.2f} s"
        table.add_row(x["signal"], placed, f"{x['longest_pause_s']:.2f} s")
    table.caption = (
        "{requests:,} requests, {hang_ups} hang-ups, {moves} moves: {0} lost, {wrong} wrong, "
        "{ties} ties. Idle afterwards: {idle_after}."
    ).format(len(report["lost"]), **report)
    return table
