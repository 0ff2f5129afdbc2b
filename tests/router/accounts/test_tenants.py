"""Tenants, bids and charges as clients and operators see them: real gRPC, engines and ledgers."""

import csv
import io
import math
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from volery.client import Client

from support.engines import ids
from support.ledgers import audit
from support.pipelines import everything, request
from support.servers import ADMIN_KEY, eventually, idle
from support.tenants import ask, failure


def test_bids_set_the_order_and_each_pays_the_harm_that_it_does(start, location):
    operator = start(location, max_step_tokens=8)
    clients = [operator.add(name) for name in "xyz"]
    calls = [
        ask(client, ids(16, bid), bid=bid, request_id=f"bid {bid}")
        for client, bid in zip(clients, (2, 10, 6), strict=True)
    ]
    engine, firsts = operator.cluster.engines[0], []
    step = engine.step
    engine.step = lambda: firsts.extend(outputs := step()) or outputs
    charges = [call.result().charge for call in operator.cluster.as_one_round(calls)]
    assert [(x.place, x.bid, x.payment) for x in charges] == [(3, 2, 0), (1, 10, 4), (2, 6, 1)]
    assert [(x.round, x.round_size, x.queued_s > 0) for x in charges] == [(1, 3, True)] * 3
    assert list(dict.fromkeys(x.request_id[-1] for x in firsts)) == ["1", "2", "0"]
    assert audit(location)[1] == {"bid 10": 4_000_000, "bid 6": 1_000_000}
    assert operator.balances() == {"x": 100, "y": 96, "z": 99}

    *_, last = clients[1].stream([1, 2], max_tokens=9, ignore_eos=True, bid=50)
    assert (last.charge.round_size, last.charge.payment) == (1, 0)


def test_http_has_the_same_keys_bids_and_caps(operator):
    x, y = (operator.json("add", name, "--balance", 9)["api_key"] for name in "xy")
    cluster, body = operator.cluster, {"model": "tiny", "prompt": "hi", "max_tokens": 70}
    first, second = (cluster.openai(key).completions.create for key in (x, y))
    calls = [
        lambda: first(**body, extra_body={"bid": 2, "ignore_eos": True}),
        lambda: list(second(**body, stream=True, extra_headers={"X-Volery-Bid": "5"}))[-1],
    ]
    charges = [call.result().charge for call in cluster.as_one_round(calls)]
    assert [(each["place"], each["payment"]) for each in charges] == [(2, 0), (1, 2)]
    with pytest.raises(openai.AuthenticationError):
        cluster.openai("vk-wrong").models.list()
    assert cluster.post("/health", method="GET")[0] == 200
    operator.run("set", "y", "--max-running", 2)
    assert len(second(**body | {"prompt": list("abcde")}).choices) == 5
    operator.run("set", "x", "--tokens-per-minute", 1)
    first(**body)
    with pytest.raises(openai.RateLimitError) as caught:
        first(**body, stream=True)
    assert int(caught.value.response.headers["retry-after"]) > 60


def test_with_no_tenants_everyone_is_served_free_and_bids_still_order(operator):
    client = Client(operator.cluster.address, "any key")
    calls = operator.cluster.as_one_round([ask(client, [bid], bid=bid) for bid in (1, 3, 2)])
    assert [(x.result().charge.place, x.result().charge.payment) for x in calls] == [
        (3, 0),
        (1, 0),
        (2, 0),
    ]


def test_pipeline_requests_bid_too(start, tmp_path):
    operator = start(pipelines=[everything(tmp_path)])
    x, y = operator.add("x"), operator.add("y")
    calls = [lambda: x.run("everything", **request(), bid=1)]
    calls += [lambda: y.run("everything", **request(), bid=5)]
    results = [call.result() for call in operator.cluster.as_one_round(calls)]
    assert [(each.charge.place, each.charge.payment) for each in results] == [(2, 0), (1, 1)]
    assert "admin key" in failure(lambda: x.replace_catalogue("everything", tmp_path / "words.txt"))
    eventually(lambda: operator.json("statement", "y")["usage"])
    assert operator.json("statement", "y")["usage"][0]["prompt_tokens"] == results[1].tokens > 0


def test_a_bid_is_cut_to_what_is_left_and_a_value_is_paced(operator):
    poor = operator.add("poor", "--default-bid", 0.5, balance=3)
    paced = operator.add("paced", "--budget", 10, "--period", "1d", balance=0)
    calls = [ask(poor), ask(poor, bid=2), ask(poor, bid=2), ask(poor, value=1e300)]
    calls += [ask(paced, value=2)] * 2
    used = [call.result().charge.bid for call in operator.cluster.as_one_round(calls)]
    assert used[:5] == [0.5, 2, 0.5, 0, 2]
    assert 0 < used[5] < 1


@pytest.mark.parametrize("name", ["bid", "value"])
def test_a_bid_that_is_no_amount_is_refused(operator, name):
    client = Client(operator.cluster.address)
    for amount in (-1, -1e-9, math.nan, math.inf):
        assert failure(ask(client, **{name: amount})).startswith(f"INVALID_ARGUMENT: {name}: must")
    assert "not both" in failure(ask(client, bid=1, value=1))


def test_keys_work_from_when_they_are_made_until_they_are_revoked(operator, tmp_path, monkeypatch):
    first, address = operator.add("x"), operator.cluster.address
    secret = operator.json("key", "x")["api_key"]
    assert ask(first)().token_ids
    for key in (None, "vk-wrong", secret[:11], ADMIN_KEY):
        assert failure(ask(Client(address, key))).startswith("UNAUTHENTICATED")
    assert failure(Client(address).status).startswith("UNAUTHENTICATED")
    assert Client(address, ADMIN_KEY).status().workers
    operator.run("revoke", "x", "--key-id", secret[:11])
    assert failure(ask(Client(address, secret))).startswith("UNAUTHENTICATED")
    assert ask(first)().token_ids
    operator.run("revoke", "x")
    assert failure(ask(first)).startswith("UNAUTHENTICATED")
    assert not any(secret.encode() in x.read_bytes() for x in tmp_path.glob("ledger.db*"))
    monkeypatch.setenv("VOLERY_ADMIN_KEY", secret)
    assert "UNAUTHENTICATED" in operator.run("credit", "x", 5)


def test_a_retry_pays_once_a_cancellation_pays_and_a_failure_does_not(operator, tmp_path):
    x, y, cluster = operator.add("x"), operator.add("y"), operator.cluster
    rival = ask(y, [9], bid=3)
    for _ in range(2):
        won, _ = cluster.as_one_round([ask(x, bid=5, idempotency_key="k"), rival])
        assert (won.result().charge.payment, operator.balances()["x"]) == (3, 97)

    def hang_up():
        next(x.stream([1], bid=5, max_tokens=500, ignore_eos=True))

    cluster.as_one_round([hang_up, rival])
    eventually(lambda: operator.balances()["x"] == 94)

    eventually(lambda: idle(x))
    cluster.engines[0].step = lambda: 1 / 0
    assert all(call.exception() for call in cluster.as_one_round([ask(x, bid=5), rival]))
    cluster.restart_router()
    assert audit(tmp_path / "ledger.db")[0] == {"x": 94_000_000, "y": 100_000_000}


def test_a_batch_that_fails_pays_for_none_of_its_open_prompts(operator, tmp_path):
    key, y = operator.json("add", "x", "--balance", 100)["api_key"], operator.add("y")
    cluster, headers = operator.cluster, {"Authorization": f"Bearer {key}"}
    engine, (view,) = cluster.engines[0], cluster.fleet.dispatcher.workers
    add = engine.add

    def status_of(*prompts):
        body = {"prompt": prompts, "max_tokens": 300, "ignore_eos": True, "bid": 5}
        with ThreadPoolExecutor(2) as threads, cluster.holding_rounds():
            threads.submit(ask(y, [9], bid=3))
            call = threads.submit(cluster.post, "/v1/completions", body, headers)
            eventually(lambda: len(view.generation) == 3)
        return call.result()[0]

    def refuse_6(request, matcher=None):
        return add(request._replace(prompt_ids=[x for x in request.prompt_ids if x != 6]), matcher)

    engine.add = refuse_6
    assert status_of([1], [2]) == 200
    assert (left := operator.balances()["x"]) < 100
    assert status_of([1], [6]) == 400
    cluster.restart_router()
    assert audit(tmp_path / "ledger.db")[0]["x"] == left * 1_000_000


@pytest.mark.parametrize("loss", ["router", "last prompt"])
def test_a_batch_that_is_not_delivered_pays_nothing_for_its_finished_prompts(
    operator, tmp_path, loss
):
    key, y = operator.json("add", "x", "--balance", 100)["api_key"], operator.add("y")
    cluster, headers = operator.cluster, {"Authorization": f"Bearer {key}"}
    engine, (view,) = cluster.engines[0], cluster.fleet.dispatcher.workers
    add, body = engine.add, {"prompt": [[1], [2], [6]], "max_tokens": 2, "bid": 5}
    engine.add = lambda request, matcher: request.prompt_ids == [6] or add(request, matcher)
    with ThreadPoolExecutor(2) as threads:
        with cluster.holding_rounds():
            rival = threads.submit(ask(y, [9], bid=3))
            call = threads.submit(cluster.post, "/v1/completions", body, headers)
            eventually(lambda: len(view.generation) == 4)
        rival.result()
        eventually(lambda: y.status().open_requests == 1)
        if loss == "router":
            cluster.restart_router()
        else:
            object.__setattr__(cluster.options, "worker_wait_s", 0)
            cluster.kill(0)
        assert call.exception() or call.result()[0] >= 500
    cluster.restart_router()
    assert audit(tmp_path / "ledger.db")[0]["x"] == 100_000_000


def test_a_request_that_a_busy_worker_refuses_pays_nothing(operator, tmp_path, monkeypatch):
    monkeypatch.setattr("volery.workers.serving.grammar_queue.MAX_WAITING", 0)
    x, y = operator.add("x"), operator.add("y")
    constrained = ask(x, bid=5, regex="new", ignore_eos=False)
    won, _ = operator.cluster.as_one_round([constrained, ask(y, [9], bid=3)])
    assert "wait for their grammars" in str(won.exception())
    operator.cluster.restart_router()
    assert audit(tmp_path / "ledger.db")[1] == {}


def test_a_request_that_moves_is_charged_once(operator, tmp_path):
    x, y, cluster = operator.add("x"), operator.add("y"), operator.cluster

    def die():
        cluster.engines[0].step = list
        cluster.add_worker()
        cluster.kill(0)
        return []

    cluster.engines[0].step = die
    won, _ = cluster.as_one_round([ask(x, bid=5, request_id="moved"), ask(y, [9], bid=3)])
    assert (won.result().worker, won.result().charge.payment) == ("w1", 3)
    assert audit(tmp_path / "ledger.db")[1] == {"moved": 3_000_000}


def test_caps_on_open_requests_and_on_tokens(operator):
    few, slow = operator.add("few", "--max-running", 1), operator.add("slow")
    with operator.cluster.holding_rounds(), ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(ask(few, timeout=1))
        eventually(lambda: few.status().workers[0].queued)
        assert failure(ask(few)).startswith("RESOURCE_EXHAUSTED: the tenant has 1 requests open")
        assert "DEADLINE" in str(waiting.exception())
    eventually(lambda: idle(few))
    assert ask(few)().token_ids
    operator.run("set", "slow", "--tokens-per-minute", 60)
    ask(slow, ids(50), max_tokens=40)()
    assert "tokens_per_minute; retry in 3" in failure(ask(slow))


def test_an_isolated_tenant_shares_no_prefix_and_usage_is_recorded(operator):
    x, y, alone = operator.add("x"), operator.add("y"), operator.add("alone", "--isolated")
    hits = [ask(client, ids(41))().cached_tokens for client in (x, y, alone, alone)]
    assert hits == [0, 40, 0, 40]
    operator.cluster.restart_router()
    (day,) = operator.json("statement", "alone")["usage"]
    today = time.strftime("%Y-%m-%d", time.gmtime())
    assert list(day.values()) == [today, "tiny", 2, 82, 40, 4, "", 0]


def test_while_the_database_is_away_known_keys_are_served_unpriced(start, postgres):
    operator = start(url := postgres.new_database())
    x, y, cluster = operator.add("x"), operator.add("y"), operator.cluster
    calls = [ask(x, bid=5), ask(y, [9], bid=3)]

    def crash_after_the_round():
        del cluster.engines[0].step
        postgres.crash()
        return []

    cluster.engines[0].step = crash_after_the_round
    try:
        charges = [call.result().charge for call in cluster.as_one_round(calls)]
        assert (charges[0].unpriced, charges[0].payment, x.status().ledger_away) == (True, 0, True)
        assert (charges[0].bid, (later := calls[0]().charge).bid, later.unpriced) == (5, 0, True)
        assert "UNAUTHENTICATED" in failure(ask(Client(cluster.address, "vk-wrong")))
        assert "is away" in operator.run("list")
        stranger = Client(start(url).cluster.address, retry_s=0)
        assert failure(ask(stranger)).startswith("UNAVAILABLE: the router cannot read its tenants")
    finally:
        postgres.start()
    eventually(lambda: not x.status().ledger_away)
    assert cluster.as_one_round(calls)[0].result().charge.payment == 3
    assert audit(url)[0] == {"x": 97_000_000, "y": 100_000_000}
    eventually(lambda: [day["requests"] for day in operator.json("statement", "x")["usage"]] == [3])


def test_a_statement_is_safe_in_a_spreadsheet_and_a_terminal(operator):
    notes = ["=1+1", " @SUM(A1)", "a;-2+3", 'say "hi",\n+go', "\x1b[2J[bold]é"]
    operator.add("x", balance=0)
    for note in notes:
        operator.run("credit", "x", "1.5", f"--note={note}")
    operator.run("credit", "x", "-0.000001")
    entries = operator.json("statement", "x")["entries"]
    assert [(x["amount"], x["label"]) for x in entries] == [*((1.5, x) for x in notes), (-1e-6, "")]
    text = operator.run("statement", "x", "--csv")
    rows = list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"), newline="")))
    inert = ["'=1+1", "' @SUM(A1)", "a;'-2+3", 'say "hi",\n\'+go', notes[4], ""]
    assert ([x["label"] for x in rows], rows[-1]["amount"]) == (inert, "-0.000001")
    assert r"\x1b[2J[bold]é" in operator.run("statement", "x")
    assert operator.json("statement", "x", "--until", "2020-01-01")["entries"] == []
    assert "7.499999" in operator.run("list")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["add", "x"], "ALREADY_EXISTS"),
        (["add", "=x"], "INVALID_ARGUMENT: name"),
        (["add", "y", "--budget", 5], "a budget needs its period"),
        (["add", "y", "--quota", 5], "a quota needs its period"),
        (["add", "y", "--budget", 5, "--period", "9999999d"], "100 years"),
        (["add", "y", "--balance", -5], "below 0"),
        (["credit", "x", -101], "below 0"),
        (["credit", "nobody", 1], "NOT_FOUND"),
        (["statement", "nobody"], "NOT_FOUND"),
        (["revoke", "x", "--key-id", "vk-none"], "NOT_FOUND"),
    ],
)
def test_a_refused_change_names_its_cause_and_changes_nothing(operator, args, message):
    operator.add("x")
    assert message in operator.run(*args)
    assert operator.balances() == {"x": 100}
