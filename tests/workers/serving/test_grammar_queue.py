"""The order in which requests with grammars reach a worker's engine."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from volery.client import Client, VoleryError
from volery.protos.wire.frames import Work
from volery.workers import Request, SamplingParams
from volery.workers.serving import grammar_queue

from support.grammars import new_grammars
from support.servers import LocalCluster, eventually


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1]) as cluster:
        yield cluster


def ask(name, regex=None, ordered=True, tenant=""):
    params = SamplingParams(regex=regex, max_tokens=1)
    return Request(name, [1], params, tenant=tenant, ordered=ordered)


def test_a_request_with_a_grammar_keeps_its_place_in_a_round(cluster, monkeypatch):
    monkeypatch.setattr(grammar_queue, "HOLD_S", 60)
    (worker,), (engine,) = cluster.workers, cluster.engines
    added, add = [], engine.add
    monkeypatch.setattr(engine, "add", lambda x, *rest: (added.append(x.id), add(x, *rest)))

    async def send(requests):
        worker._accept(worker.connections.routers[0], Work(requests))

    for _ in ("new", "cached"):
        added.clear()
        cluster.run(send([ask("1", "a"), ask("2"), ask("no", "("), ask("3", "b"), ask("4")]))
        eventually(lambda: len(added) == 4 and not worker.connections.open_calls)
        assert added == ["1", "2", "3", "4"]


def test_a_client_gets_a_refusal_that_only_a_trial_can_give(cluster):
    with Client(cluster.address) as client, ThreadPoolExecutor(2) as threads:
        calls = [threads.submit(client.generate, "x", regex="a(?=b)") for _ in range(2)]
        assert all("regex: cannot be enforced" in str(x.exception()) for x in calls)


class Rig:
    """A queue whose trials wait at a gate. Patterns that start with "slow" outlast the first."""

    def __init__(self):
        self.ready, self.tried, self.gate = [], [], threading.Event()
        self._grammars = grammars = new_grammars()
        attempt = grammars.attempt

        def gated(source, sandbox):
            self.tried.append(regex := source.constraints.regex)
            assert self.gate.wait(60)
            if regex.startswith("slow"):
                return None if sandbox is grammars.sandboxes[0] else self._end.wait(60)
            return attempt(source, sandbox)

        grammars.attempt, self._end = gated, threading.Event()
        self.grammar_queue = grammar_queue.GrammarQueue(
            grammars, self._note, lambda name, error: pytest.fail(name)
        )

    def _note(self, ready):
        self.ready += [request.id for request, _ in ready]

    async def until(self, condition):
        await asyncio.to_thread(eventually, condition)

    def run(self, test):
        async def main():
            self.grammar_queue.start()
            try:
                await test()
            finally:
                self.grammar_queue.close()
                self.gate.set()
                self._end.set()

        asyncio.run(main())


def test_a_slow_grammar_holds_its_round_only_for_a_while_and_only_if_it_had_bids():
    async def test():
        rig.grammar_queue.accept([ask("unpaid", "a", ordered=False), ask("1")], [])
        rig.grammar_queue.accept([ask("2"), ask("slow", "b"), ask("3")], [])
        assert rig.ready == ["1", "2"]
        await rig.until(lambda: rig.ready == ["1", "2", "3"])
        rig.gate.set()
        await rig.until(lambda: rig.ready[3:] == ["unpaid", "slow"])

    (rig := Rig()).run(test)


def test_a_cancelled_request_lets_the_rest_go_and_its_grammar_is_not_tried(monkeypatch):
    monkeypatch.setattr(grammar_queue, "HOLD_S", 60)

    async def test():
        rig.grammar_queue.accept(
            [ask("a", "a"), ask("twin", "a"), ask("b", "b"), ask("1"), ask("2")], []
        )
        await rig.until(lambda: rig.tried)
        rig.grammar_queue.accept([], ["a", "b", "1"])
        assert rig.ready == []
        rig.gate.set()
        rig.grammar_queue.accept([ask("c", "c")], [])
        await rig.until(lambda: rig.ready == ["twin", "2", "c"])
        assert rig.tried == ["a", "c"]

    (rig := Rig()).run(test)


@pytest.mark.parametrize("tenant", ["flood", "other"])
def test_a_flood_of_slow_grammars_does_not_hold_up_a_quick_one(tenant):
    async def test():
        flood = [ask(f"slow{i}", f"slow{i}", False, "flood") for i in range(50)]
        rig.grammar_queue.accept([*flood, ask("quick", "quick", False, tenant)], [])
        rig.gate.set()
        await rig.until(lambda: rig.ready == ["quick"])
        assert len(set(rig.tried[: rig.tried.index("quick")])) == 1

    (rig := Rig()).run(test)


def test_requests_that_wait_for_their_grammars_do_not_hold_up_the_routers_queue(
    cluster, monkeypatch
):
    grammars, gate = cluster.engines[0].grammars, threading.Event()
    attempt = grammars.attempt
    monkeypatch.setattr(grammars, "attempt", lambda *x: gate.wait(60) and attempt(*x))
    monkeypatch.setattr(grammar_queue, "MAX_WAITING", 1)
    with Client(cluster.address) as client, ThreadPoolExecutor(1) as threads:
        slow = threads.submit(client.generate, "x", regex="slow", n=40)
        try:
            eventually(lambda: client.status().open_requests)
            assert client.generate("x", max_tokens=1, timeout=20).token_ids
            with pytest.raises(VoleryError, match=r"RESOURCE_EXHAUSTED.*wait for their grammars"):
                client.generate("x", regex="other")
        finally:
            gate.set()
        assert slow.result().text == "slow"
        assert client.generate("x", regex="other").text == "other"
