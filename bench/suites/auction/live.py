"""A trace on a real worker, behind the real channel and any dispatcher, in one process."""

import asyncio
import itertools
import time

from volery.bench.simulator.outcomes import Outcome
from volery.bench.simulator.simulation import ticket_of
from volery.bench.workloads.traces import Row, Trace, token_ids
from volery.protos.api.request import Request
from volery.protos.api.sampling import SamplingParams
from volery.protos.wire.block_hash import reusable_hashes
from volery.protos.wire.frames import Endpoint
from volery.router.fleet.attempt import Attempt
from volery.router.fleet.fleet import Fleet
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.streams import Stream
from volery.workers.options import EngineOptions
from volery.workers.serving.replica import load_replica
from volery.workers.serving.server import WorkerServer


class LiveWorker:
    def __init__(self, model: str, options: EngineOptions, dispatcher: Dispatcher) -> None:
        self._model, self._options = model, options
        self._fleet = Fleet(self._discover, dispatcher)
        self._ids = map(str, itertools.count())

    async def run(self, warm_up: Trace, trace: Trace) -> list[Outcome]:
        server = WorkerServer("w0", "127.0.0.1")
        self._endpoint = await server.start(lambda: load_replica(self._model, self._options))
        linking = asyncio.create_task(self._fleet.run())
        try:
            await self._fleet.limits()
            for row in warm_up.rows:
                await self._send(row, warm_up.block_size)
            return await asyncio.gather(*(self._send(x, trace.block_size) for x in trace.rows))
        finally:
            linking.cancel()
            await asyncio.wait([linking])
            await server.stop()

    async def _discover(self) -> list[Endpoint]:
        return [self._endpoint]

    async def _send(self, row: Row, trace_block_size: int) -> Outcome:
        prompt, size = token_ids(row, trace_block_size), self._options.block_size
        params = SamplingParams(max_tokens=row.output_length, temperature=0, ignore_eos=True)
        outcome = Outcome(row, time.perf_counter())
        ticket = ticket_of(row, reusable_hashes(b"", prompt, size), size)
        async with self._fleet.turn(ticket) as link:
            request = Request(
                next(self._ids),
                prompt,
                params,
                ordered=ticket.round.ordered,
                pinned_blocks=ticket.round.pinned_blocks,
            )
            ticket.on_start = lambda: setattr(outcome, "first_token", time.perf_counter())
            stream, attempt = Stream(1, None), Attempt(link.id, time.monotonic())
            await link.generate(request, stream, ticket, attempt)
        outcome.ended, outcome.worker = time.perf_counter(), link.id
        outcome.cached_tokens = stream.cached_tokens
        return outcome
