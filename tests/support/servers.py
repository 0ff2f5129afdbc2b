"""A router and workers with real sockets and real gRPC, on a thread of the test's process."""

import asyncio
import contextlib
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.client import HTTPConnection
from types import SimpleNamespace

import openai
import orjson

from volery.common.pipelines.files import read_pipelines
from volery.router.accounts.records import key_digest
from volery.router.options import ApiOptions, RouterOptions
from volery.router.served_model import ModelPlan
from volery.router.service import RouterService
from volery.workers.serving.replica import load_replica
from volery.workers.serving.server import WorkerServer

from support.engines import options

ADMIN_KEY = "the-admin-key-of-the-tests"


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def idle(client):
    return not any(w.running or w.waiting or w.kv_blocks_in_use for w in client.status().workers)


@contextlib.contextmanager
def paused(cluster, after=0):
    """The engines stand still once they have given so many outputs."""
    go, given = threading.Event(), []
    for engine in cluster.engines:

        def step(real=engine.step):
            if len(given) >= after and not go.wait(0.01):
                return []
            given.extend(outputs := real())
            return outputs

        engine.step = step
    try:
        yield given
    finally:
        go.set()


class LocalCluster:
    # grpc.aio ties itself to the first event loop that it sees, so all clusters share one.
    _loop = None

    def __init__(
        self,
        folder,
        workers=1,
        pipelines=(),
        specs=(),
        router=None,
        api_options=None,
        ledger=":memory:",
        compile="off",
        adapters=None,
        aliases=(),
        ray_metrics=None,
        **settings,
    ):
        if LocalCluster._loop is None:
            LocalCluster._loop = asyncio.new_event_loop()
            threading.Thread(target=LocalCluster._loop.run_forever, daemon=True).start()
        self.folder, self.specs = folder, read_pipelines(pipelines) + list(specs)
        self.ledger, self.compile, self.aliases = ledger, compile, aliases
        self._ray_metrics = ray_metrics
        self.log_lines = []  # the request log's, parsed
        self._session = tempfile.TemporaryDirectory()  # as Ray's, it outlives a router
        self._store = f"{self._session.name}/store.db" if ledger == ":memory:" else None
        self.api_options = ApiOptions(grpc_port=0, http_port=0, **api_options or {})
        self.options = RouterOptions(**router or {})
        self.workers, self.endpoints, self.engines = [], [], []
        self.service, self.routers, self.adapters = None, [], adapters or {}
        self.run(self.start_router())
        for _ in range(workers):
            self.add_worker(**settings)

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def openai(self, key="none"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def post(self, path, body=None, headers=None, method="POST"):
        """The status, and the reply as strict JSON."""
        data = json.dumps(body) if isinstance(body, dict) else body
        with contextlib.closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request(
                method, path, data, {"Content-Type": "application/json"} | (headers or {})
            )
            response = connection.getresponse()
            return response.status, orjson.loads(response.read())

    def add_worker(self, pipelines_only=False, stall_limit_s=120, before_start=id, **settings):
        replica = load_replica(
            str(self.folder),
            options(**settings),
            self.specs,
            pipelines_only=pipelines_only,
            compile=self.compile,
        )
        worker = WorkerServer(f"w{len(self.workers)}", "127.0.0.1", stall_limit_s)
        self.engines.append(replica.engine)
        before_start(len(self.workers))
        endpoint = self.run(worker.start(lambda: replica))
        self.workers.append(worker)
        self.endpoints.append(endpoint)
        eventually(lambda: endpoint.id in self._linked)

    def kill(self, number):
        """As when its process dies: it hangs up without a word."""

        async def hang_up():
            for router in self.workers[number].connections.routers:
                router.close()

        self.endpoints[number] = None
        self.run(hang_up())

    @contextlib.contextmanager
    def holding_rounds(self):
        """As if the workers were busy."""
        dispatcher = self.fleet.dispatcher

        async def release():
            for view in dispatcher.workers:
                del view.wants_round
                dispatcher.report(view, view.load)

        for view in dispatcher.workers:
            view.wants_round = lambda queue: False
        try:
            yield
        finally:
            self.run(release())

    def as_one_round(self, calls):
        """They arrive in their order. Returns their futures, all done."""
        (view,), futures = self.fleet.dispatcher.workers, []
        with ThreadPoolExecutor(len(calls)) as threads, self.holding_rounds():
            for call in calls:
                futures.append(threads.submit(call))
                eventually(lambda: len(view.generation) + len(view.pipelines) == len(futures))
        return futures

    async def start_router(self):
        self.service = await self._routed(self.api_options)
        self.fleet, self._linked = self.service.models.find().fleet, set()
        self._noting = asyncio.create_task(self.fleet.until(self._note_links))
        ports = {name: getattr(self.service, name) for name in ("grpc_port", "http_port")}
        self.api_options = replace(self.api_options, **ports)
        self.address = f"127.0.0.1:{self.service.grpc_port}"
        self.url = f"http://127.0.0.1:{self.service.http_port}"

    def add_router(self, **ports):
        """By default on ports of its own, so that a test can choose between the routers."""
        api_options = replace(self.api_options, **{"grpc_port": 0, "http_port": 0} | ports)
        self.routers.append(service := self.run(self._routed(api_options)))
        eventually(lambda: len(service.models.find().links) == len(self.fleet.links))
        eventually(lambda: len(service.peers.everyone) == len(self.routers) + 1)
        eventually(lambda: len(self.service.peers.everyone) == len(self.routers) + 1)
        return service

    def stop_router(self, service):
        self.routers.remove(service)
        self.run(service.stop(0))

    async def _routed(self, api_options):
        async def discover():
            return [
                e for e, w in zip(self.endpoints, self.workers, strict=False) if e and w.healthy
            ]

        async def find_peers():
            return [x.peers.endpoint for x in (self.service, *self.routers) if x]

        service = RouterService(self.options, self.ledger, key_digest(ADMIN_KEY), store=self._store)
        plan = ModelPlan(
            name="tiny",
            aliases=self.aliases,
            source=str(self.folder),
            options=self.options,
            pipelines=self.specs,
            adapters=self.adapters,
        )
        service.models.offer(await service.link(plan, discover))
        await service.peers.start("127.0.0.1", find_peers)
        log = SimpleNamespace(info=lambda _, line: self.log_lines.append(json.loads(line)))
        await service.start(api_options, ray_metrics=self._ray_metrics, log=log)
        return service

    def _note_links(self):
        """Even those that break at once."""
        self._linked |= {link.id for link in self.fleet.links}
        return False

    def restart_router(self):
        self._loop.call_soon_threadsafe(self._noting.cancel)
        self.run(self.service.stop(0))
        self.run(self.start_router())
        alive = [w for w, e in zip(self.workers, self.endpoints, strict=True) if e and w.healthy]
        eventually(lambda: len(self.fleet.links) == len(alive))

    async def _stop(self):
        self._noting.cancel()
        for service in (self.service, *self.routers):
            await service.stop(0)
        for worker in self.workers:
            await worker.stop()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.run(self._stop())
        self._session.cleanup()
