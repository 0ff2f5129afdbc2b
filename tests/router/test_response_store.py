"""Stored responses: their bounds, whose they are, and that every router has them."""

import asyncio
import time

import openai
import pytest

from volery.cluster.cli import main
from volery.protos.api.errors import Unavailable
from volery.router import response_store
from volery.router.accounts.database import Database
from volery.router.response_store import KEPT_S, ResponseStore

from support.ledgers import audit, transaction
from support.servers import ADMIN_KEY, LocalCluster

ASKED = {"model": "tiny", "max_output_tokens": 3}


def test_each_tenant_keeps_its_latest_within_the_bound_and_for_so_long(location, monkeypatch):
    async def check():
        stores = [ResponseStore(Database(location), name, 100) for name in ("one", "one", "two")]
        running = [asyncio.create_task(store.run()) for store in stores]
        first, second, other_cluster = stores
        assert await first.put("b", {"0": b"b"})
        for number in range(4):
            assert await stores[number % 2].put("a", {str(number): bytes(30)})
        assert all(await asyncio.gather(*(first.put("a", {x: bytes(20)}) for x in "45")))
        assert not await first.put("a", {"6": bytes(60), "7": bytes(41)})
        kept = [await second.get("a", str(number)) for number in range(8)]
        assert [len(x or b"") for x in kept] == [0, 0, 30, 30, 20, 20, 0, 0]
        assert [await x.get("b", "0") for x in (first, other_cluster)] == [b"b", None]

        later = time.time() + KEPT_S
        monkeypatch.setattr(response_store, "time", type("Clock", (), {"time": lambda: later}))
        assert await first.get("b", "0") is None
        assert await first.put("c", {"0": b"c"})
        for task in running:
            task.cancel()

    asyncio.run(check())
    with transaction(location) as db:
        assert db.exec_driver_sql("SELECT tenant FROM volery_responses").all() == [("c",)]


def test_a_conversation_goes_on_at_any_router_and_for_its_tenant_alone(
    tiny, tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    with LocalCluster(tiny[1], ledger=str(ledger := tmp_path / "ledger.db")) as cluster:
        keys = []
        for name in "ab":
            main(["tenants", "add", name, "--balance", "5", "--json", "--address", cluster.address])
            keys.append(capsys.readouterr().out.split('"api_key": "')[1].split('"')[0])
        own, stranger = (cluster.openai(key).responses for key in keys)
        url = f"http://127.0.0.1:{cluster.add_router().http_port}/v1"
        elsewhere = openai.OpenAI(base_url=url, api_key=keys[0], max_retries=0).responses

        first = own.create(input="one", instructions="x" * 99, **ASKED)
        *_, last = elsewhere.create(
            input="two", previous_response_id=first.id, stream=True, **ASKED
        )
        second = last.response
        assert own.retrieve(second.id) == second
        for attempt in (
            lambda: stranger.retrieve(first.id),
            lambda: stranger.delete(first.id),
            lambda: stranger.create(input="a", previous_response_id=first.id, **ASKED),
            lambda: stranger.create(input=[{"id": first.output[0].id}], **ASKED),
            lambda: own.retrieve(own.create(input="a", store=False, **ASKED).id),
            lambda: own.create(input="a", previous_response_id="\0", **ASKED),
        ):
            with pytest.raises(openai.NotFoundError, match="is not found; it was not stored"):
                attempt()

        elsewhere.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            own.retrieve(first.id)
        cluster.restart_router()
        own, texts = cluster.openai(keys[0]).responses, [x.output_text for x in (first, second)]
        turns = zip(
            ["user", "assistant"] * 3, ["one", texts[0], "two", texts[1], "3"], strict=False
        )
        whole = own.input_tokens.count(input=[{"role": x, "content": y} for x, y in turns])
        third = own.create(input="3", previous_response_id=second.id, **ASKED)
        assert third.usage.input_tokens == whole.input_tokens

        def away(*_):
            raise Unavailable("the ledger is away")

        monkeypatch.setattr(ResponseStore, "_write", away)
        assert (third.store, own.create(input="a", **ASKED).store) == (True, False)
    assert audit(ledger)[0] == {"a": 5_000_000, "b": 5_000_000}


def test_with_no_room_nothing_is_stored(tiny):
    with LocalCluster(tiny[1], router={"response_store_mb": 0}) as cluster:
        response = (responses := cluster.openai().responses).create(input="a", **ASKED)
        assert response.store is False
        with pytest.raises(openai.NotFoundError):
            responses.retrieve(response.id)
