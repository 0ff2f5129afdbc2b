"""`volery bench chaos`: seeded load while routers and workers die, and clients hang up.

Every answer is compared with that of an undisturbed run on the same cluster, and every charge
with the ledger. Meanwhile new clients keep calling.
"""

import asyncio
import contextlib
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from typing import Any, Literal

import psutil
from rich.table import Table

from volery.bench.harness.child import Child
from volery.bench.harness.routers import one_for_each
from volery.bench.harness.tenants import add_tenants, charges
from volery.client import AsyncClient, Status, VoleryError
from volery.protos.api.errors import SetupError
from volery.protos.api.money import MICRO

Report = dict[str, Any]
Fault = tuple[Literal["router", "worker"], signal.Signals]

TIE = 1e-3
BACKLOGGED = {"max_running": 8, "max_step_tokens": 16}  # so that rounds form, and requests pay
_CONCURRENCY, _HANG_UP_SHARE, _RECOVERY_S, _TENANTS = 64, 0.05, 600, 2
_NEW_CALL_PERIOD_S = 0.5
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
    tenant: int
    hangs_up: bool = False
    tokens: list[int] = field(default_factory=list)
    text: str = ""
    worker: str = ""
    error: str = ""
    ended: bool = False
    longest_pause_s: float = 0
    router: str = ""  # that it entered by
    paid: int | None = None  # as its client saw


def _jobs(name: str, count: int, seed: int) -> list[_Job]:
    draws = random.Random(seed)
    prefixes = [draws.choices(range(16, 256), k=32) for _ in range(8)]
    return [
        _Job(
            draws.choice(prefixes) + draws.choices(range(16, 256), k=draws.randint(1, 8)),
            draws.choice(_KINDS)
            | {"seed": number, "max_tokens": draws.randint(8, 24)}
            | {"bid": draws.randint(1, 100), "request_id": f"{name}-{number}"},
            draws.randrange(_TENANTS),
            draws.random() < _HANG_UP_SHARE,
        )
        for number in range(count)
    ]


class Chaos:
    def __init__(self, cluster: Child) -> None:
        """Only processes that descend from the cluster's are ever signalled."""
        self._cluster, self._keys = cluster, add_tenants(cluster, _TENANTS)
        self._places = asyncio.Semaphore(_CONCURRENCY)
        self._new_calls: list[str] = []  # each one's error, if any

    async def run(self, requests: int, faults: list[Fault], seed: int) -> Report:
        async with self._connect() as self._client:
            self._whole = await self._client.status()
            calm, disturbed = _jobs("calm", requests, seed), _jobs("disturbed", requests, seed)
            print("the undisturbed run", file=sys.stderr)
            async with self._sending(calm, may_hang_up=False) as load:
                await load
            random.Random(seed).shuffle(faults)
            strikes, done = [], asyncio.Event()
            calling = asyncio.create_task(self._keep_calling(done))
            for number, (kind, fault) in enumerate(faults):
                print(f"fault {number + 1} of {len(faults)}: {fault.name}, {kind}", file=sys.stderr)
                strikes.append(await self._disturb(disturbed[number :: len(faults)], kind, fault))
            await self._until_whole()
            done.set()
            await calling
            differing = [(a, b) for a, b in zip(calm, disturbed, strict=True) if _differ(a, b)]
            ties = sum([await self._is_tie(*pair) for pair in differing])
            return {
                "requests": requests,
                "hang_ups": sum(job.hangs_up for job in disturbed),
                "lost": [job.error for job in calm + disturbed if job.error],
                "ties": ties,
                "wrong": len(differing) - ties,
                "moves": sum(x["moves"] for x in strikes),
                "faults": strikes,
                "idle_after": await becomes_idle(self._client),
                "new_calls": len(self._new_calls),
                "failed_new_calls": list(filter(None, self._new_calls)),
            } | self._audit(disturbed)

    def _connect(self, tenant: int = 0) -> AsyncClient:
        return AsyncClient(self._cluster.address, [*self._keys.values()][tenant])

    @contextlib.asynccontextmanager
    async def _sending(
        self, jobs: list[_Job], may_hang_up: bool
    ) -> AsyncIterator[asyncio.Future[Any]]:
        """The routers take turns."""
        async with contextlib.AsyncExitStack() as stack:
            clients = [
                await stack.enter_async_context(one_for_each(partial(self._connect, tenant)))
                for tenant in range(_TENANTS)
            ]
            for job, router in zip(jobs, cycle(clients[0])):
                job.router = router
            yield asyncio.gather(
                *(self._ask(clients[x.tenant][x.router], x, may_hang_up) for x in jobs)
            )

    async def _until_whole(self) -> Status:
        async with asyncio.timeout(_RECOVERY_S):
            while True:
                with contextlib.suppress(VoleryError):  # a lone router is away for a while
                    status, whole = await self._client.status(), self._whole
                    if (len(status.workers), len(status.routers)) == (
                        len(whole.workers),
                        len(whole.routers),
                    ):
                        return status
                await asyncio.sleep(0.2)

    async def _disturb(self, jobs: list[_Job], kind: str, fault: signal.Signals) -> Report:
        """Once all are back: send the jobs, and strike the worker or router of a young stream."""
        before = await self._until_whole()
        own = {process.pid: process for process in self._cluster.process.children(recursive=True)}
        pids = {x.id: x.pid for x in before.workers} | {x.id: x.pid for x in before.routers}
        async with self._sending(jobs, may_hang_up=True) as load:
            while True:
                young = [x for x in jobs if x.tokens and not x.ended and not x.hangs_up]
                if young and sum(x.ended for x in jobs) >= len(jobs) // 4:  # some have paid by now
                    break
                if load.done():
                    raise SetupError(
                        "the answers come too quickly to be disturbed; use a larger model"
                    )
                await asyncio.sleep(0.002)
            victim = own[pids[target := getattr(young[0], kind)]]
            streams = sum(getattr(x, kind) == target for x in young)
            victim.send_signal(fault)
            start, placed_s = time.perf_counter(), None
            while kind == "worker" and placed_s is None and not load.done():
                if (await self._client.status()).moves > before.moves:
                    placed_s = time.perf_counter() - start
                await asyncio.sleep(0.005)
            await load
        with contextlib.suppress(psutil.NoSuchProcess):
            victim.resume()
        return {
            "of": kind,
            "signal": fault.name,
            "streams": streams,
            "moves": (await self._client.status()).moves - before.moves if kind == "worker" else 0,
            "placed_anew_s": placed_s,
            "longest_pause_s": max(job.longest_pause_s for job in jobs),
        }

    async def _ask(self, client: AsyncClient, job: _Job, may_hang_up: bool) -> None:
        stream, last = client.stream(job.prompt, **job.options), 0.0
        try:
            async with self._places, contextlib.aclosing(stream):
                async for piece in stream:
                    now = time.perf_counter()
                    job.longest_pause_s, last = max(job.longest_pause_s, now - (last or now)), now
                    job.tokens += piece.token_ids
                    job.text, job.worker = job.text + piece.text, piece.worker
                    job.paid = round(piece.charge.payment * MICRO) if piece.charge else None
                    if may_hang_up and job.hangs_up and len(job.tokens) > 2:
                        break
        except VoleryError as error:
            job.error = str(error)
        job.ended = True

    async def _keep_calling(self, done: asyncio.Event) -> None:
        """Each on a new connection."""

        async def call() -> None:
            try:
                async with self._connect() as client:
                    await client.generate([1], max_tokens=1, bid=0)
                self._new_calls.append("")
            except VoleryError as error:
                self._new_calls.append(str(error))

        async with asyncio.TaskGroup() as calls:
            while not done.is_set():
                calls.create_task(call())
                await asyncio.sleep(_NEW_CALL_PERIOD_S)

    def _audit(self, jobs: list[_Job]) -> Report:
        """A client that has hung up sees no charge. It may have had one, of at most its bid."""
        taken = sum((charges(self._cluster, tenant) for tenant in self._keys), Counter[str]())
        mischarged = [
            label
            for job in jobs
            if (amount := taken[label := job.options["request_id"]]) != job.paid
            and (job.paid is not None or amount > job.options["bid"] * MICRO)
        ]
        return {"charged": sum(bool(job.paid) for job in jobs), "mischarged": mischarged}

    async def _is_tie(self, calm: _Job, disturbed: _Job) -> bool:
        """Whether a nudge within rounding makes either token win where the two first differ."""
        pairs = enumerate(zip(calm.tokens, disturbed.tokens, strict=False))
        if (at := next((i for i, (a, b) in pairs if a != b), None)) is None:
            return False
        for job in (calm, disturbed):
            options: Any = job.options | {"logit_bias": {job.tokens[at]: 2 * TIE}, "bid": 0}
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
    table = Table(
        "fault", "streams", "placed anew after", "longest pause", box=None, caption_justify="left"
    )
    for x in report["faults"]:
        placed = "" if x["placed_anew_s"] is None else f"{x['placed_anew_s']:.2f} s"
        table.add_row(
            f"{x['signal']}, {x['of']}", str(x["streams"]), placed, f"{x['longest_pause_s']:.2f} s"
        )
    table.caption = (
        "{requests:,} requests, {hang_ups} hang-ups, {moves} moves: {0} lost, {wrong} wrong, "
        "{ties} ties. {charged} were charged, {1} not as their clients saw. {2} of {new_calls} new "
        "calls failed. Idle afterwards: {idle_after}."
    ).format(*(len(report[x]) for x in ("lost", "mischarged", "failed_new_calls")), **report)
    return table
