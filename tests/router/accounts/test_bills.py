"""Prices, quotas and statements as tenants and operators see them, on real routers and engines."""

import csv
import io
import json
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx
import openai
import pytest

from volery.client import Client, VoleryError
from volery.client.connection import open_channel
from volery.client.requests import metadata
from volery.protos import volery_pb2 as pb
from volery.protos.volery_pb2_grpc import VoleryStub
from volery.router.accounts import ledger
from volery.router.accounts.records import Debit, Usage, UsageKey
from volery.router.accounts.usage import UsageBatch, write_usage

from support.adapters import saved_adapter
from support.engines import ids, load
from support.ledgers import audit, transaction
from support.pipelines import everything, request
from support.servers import ADMIN_KEY, eventually, idle
from support.tenants import ask, failure

# A prompt token costs 0.01, a cached one 0.001, and an output token 0.1.
PRICE = "--prompt", 10_000, "--cached", 1000, "--output", 100_000
JANUARY_31 = 1_769_817_600
HTTP = httpx.Client(trust_env=False, timeout=60, limits=httpx.Limits(max_keepalive_connections=0))


@pytest.fixture
def priced(operator):
    operator.prices("set", "tiny", *PRICE)
    return operator


def final_statement(operator, name="x"):
    operator.cluster.restart_router()  # which writes what is left
    audit(operator.cluster.ledger)
    return operator.json("statement", name)


def get(operator, key, **query):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"{operator.cluster.url}/v1/statement"
    return HTTP.get(url, params=query, headers=headers)


def complete(operator, name, prompt="hi", **more):
    create = operator.cluster.openai(operator.keys[name]).completions.create
    return create(
        model="tiny", prompt=prompt, max_tokens=2, extra_body={"ignore_eos": True}, **more
    )


def http_refusal(operator, name):
    with pytest.raises(openai.RateLimitError) as caught:
        complete(operator, name)
    wait_s = caught.value.response.headers.get("retry-after")
    return caught.value.code, wait_s and int(wait_s)


def test_tokens_cost_the_price_of_their_time_on_top_of_the_auction(start, location):
    operator = start(location)
    x, y = operator.add("x"), operator.add("y")
    assert ask(x)().charge.cost == 0
    operator.prices("set", "tiny", *PRICE)
    assert [ask(x, ids(41))().charge.cost for _ in range(2)] == [0.61, 0.25]
    won, _ = operator.cluster.as_one_round([ask(x, bid=5), ask(y, [9], bid=3)])
    assert (won.result().charge.payment, won.result().charge.cost) == (3, 0.22)
    with ThreadPoolExecutor(1) as threads, operator.cluster.holding_rounds():
        before = threads.submit(ask(x))
        eventually(lambda: x.status().workers[0].queued)
        operator.prices("set", "tiny", "--output", 1_000_000)
    *_, after = complete(operator, "x", [1, 2], stream=True)
    assert (before.result().charge.cost, after.charge["cost"]) == (0.22, 2.02)
    operator.prices("remove", "tiny")
    assert ask(x)().charge.cost == 0

    statement = final_statement(operator)
    assert statement["totals"] == {
        "requests": 7,
        "prompt_tokens": 92,
        "cached_tokens": 40,
        "output_tokens": 14,
        "cost": 6.32,
        "opening_balance": 0,
        "credited": 100,
        "closing_balance": 93.68,
        "paid_for_tokens": 3.32,
        "paid_in_auctions": 3,
    }
    lines = [(x["item"], x["model"], x["cost"]) for x in statement["summary"]]
    assert lines == [("tokens", "tiny", 3.32), ("auction", "tiny", 3)]
    assert operator.balances() == {"x": 93.68, "y": 99.79}


def test_an_adapter_and_a_pipeline_have_their_models_price_until_they_have_their_own(
    start, tiny, tmp_path
):
    adapter = load(tiny[1]).load_adapter(saved_adapter(tiny[0], tmp_path / "sql")[1])
    operator = start(adapters={"sql": adapter}, pipelines=[everything(tmp_path)])
    x, tokens = operator.add("x", balance=10_000), []

    def costs():
        tokens.append((run := x.run("everything", **request())).tokens)
        each = ask(x, model="sql")().charge.cost, ask(x)().charge.cost
        return [*each, round(run.charge.cost / run.tokens, 9)]

    operator.prices("set", "tiny", *PRICE)
    assert costs() == [0.22, 0.22, 0.01]
    operator.prices("set", "sql", "--output", 0)
    operator.prices("set", "--pipeline", "everything", "--prompt", 20_000)
    assert costs() == [0, 0.22, 0.02]
    operator.prices("set", "tiny", "--pipeline", "everything", "--prompt", 30_000)
    assert costs() == [0, 0.22, 0.03]
    lines = [list(x.values())[1:] for x in final_statement(operator)["summary"]]
    run_cost = pytest.approx(0.06 * tokens[0])
    assert lines == [
        ["sql", "", 3, 6, 0, 6, 0.22],
        ["tiny", "", 3, 6, 0, 6, 0.66],
        ["tiny", "everything", 3, sum(tokens), 0, 0, run_cost],
    ]


def test_a_tenant_that_runs_out_finishes_owes_the_rest_and_is_then_refused(priced):
    x = priced.add("x", balance=1)
    priced.add("m", "--budget", 0.1, "--period", "1h", balance=0)
    with ThreadPoolExecutor(1) as threads, priced.cluster.holding_rounds():
        call = threads.submit(ask(x, max_tokens=30, bid=5))
        eventually(lambda: x.status().workers[0].queued)
        assert failure(ask(x)).endswith("credit is held for its open requests; retry in 1 s")
    assert (len(call.result().token_ids), call.result().charge.bid) == (30, 0)
    assert failure(ask(x)).endswith("no credit left for tokens, and no budget to renew it")
    account = final_statement(priced)["account"]
    assert (account["balance"], account["unpaid"]) == (0, 2.02)
    assert http_refusal(priced, "x") == ("insufficient_quota", None)
    assert priced.json("credit", "x", 3)["balance"] == 0.98
    assert complete(priced, "x").choices

    complete(priced, "m", [1, 2])  # 0.22, so the next hour's budget goes on its debt too
    code, wait_s = http_refusal(priced, "m")
    assert (code, 3600 < wait_s <= 7202) == ("insufficient_quota", True)
    priced.prices("set", "tiny", "--prompt", 0, "--cached", 0, "--output", 0)
    assert complete(priced, "m").choices


def test_a_retry_and_a_resumed_stream_pay_what_one_request_would(priced):
    x, params = priced.add("x"), {"max_tokens": 9, "temperature": 0, "ignore_eos": True}
    first, again = (x.generate(ids(41), idempotency_key="k", **params) for _ in range(2))
    assert (first.charge.cost, again.cached_tokens) == (1.31, 40)
    assert final_statement(priced)["totals"]["cost"] == 1.31

    def resume(token_ids, key):
        rest = pb.GenerateRequest(token_ids={"ids": ids(41, 1)}, params=params, idempotency_key=key)
        rest.resumed.add(token_ids=token_ids)
        with open_channel(priced.cluster.address) as channel:
            call = VoleryStub(channel).Generate
            return call(rest, metadata=metadata(priced.keys["x"]), wait_for_ready=True)

    reply = resume([5] * 6, "r")  # from a router that died
    assert (len(reply.choices[0].token_ids), reply.charge.cost) == (3, 1.31)
    assert final_statement(priced)["totals"]["cost"] == 2.62

    priced.prices("set", "tiny", "--output", 0)
    assert [resume([x] * 6, "s").charge.cost for x in (6, 7, 8)] == [0.47] * 3
    assert final_statement(priced)["totals"]["cost"] == 3.21  # 0.41 more, and 0.06 each


def test_a_priced_retry_draws_the_same_answer(priced):
    x, params = priced.add("x"), {"max_tokens": 12, "temperature": 5, "ignore_eos": True}
    first, again, other = (x.generate([1], idempotency_key=key, **params) for key in "kkl")
    assert first.token_ids == again.token_ids != other.token_ids


@pytest.mark.parametrize(("stream", "prompts"), [(False, 1), (True, 1), (True, 3)])
def test_a_request_that_leads_itself_into_a_dead_end_pays_if_it_has_had_output(
    priced, stream, prompts
):
    priced.add("x")
    body = {"prompt": [[1, 2]] * prompts, "max_tokens": 99, "stream": stream, "bad_words": ["X"]}
    body |= {"structured_outputs": {"regex": "[a-z]{40}X"}}
    headers = {"Authorization": f"Bearer {priced.keys['x']}"}
    reply = HTTP.post(f"{priced.cluster.url}/v1/completions", json=body, headers=headers)
    assert (reply.status_code, '"error"' in reply.text) == (200 if stream else 400, True)
    eventually(lambda: not priced.cluster.service.bank.account("x").running)
    totals = final_statement(priced)["totals"]
    worth = 0.01 * totals["prompt_tokens"] + 0.1 * totals["output_tokens"]
    assert (totals["requests"], totals["cost"]) == (prompts, pytest.approx(worth * stream))


@pytest.mark.parametrize("stream", [False, True])
def test_an_answer_with_too_many_logprobs_pays_if_it_was_streamed(priced, stream, monkeypatch):
    monkeypatch.setattr("volery.router.api.http.generation.blocks.MAX_UNREAD", 30)
    priced.add("x")
    body = {"input": "hi", "max_output_tokens": 30, "stream": stream, "temperature": 0}
    body |= {"top_logprobs": 2, "include": ["message.output_text.logprobs"]}
    headers = {"Authorization": f"Bearer {priced.keys['x']}"}
    reply = HTTP.post(f"{priced.cluster.url}/v1/responses", json=body, headers=headers)
    assert "over 30 logprobs" in reply.text
    assert (final_statement(priced)["totals"]["cost"] > 1) == stream


def test_a_models_other_name_has_the_same_price(start):
    operator = start(aliases=("alias",))
    x = operator.add("x")
    operator.prices("set", "alias", *PRICE)
    assert [ask(x, model=name)().charge.cost for name in ("alias", "tiny")] == [0.22, 0.22]
    operator.prices("remove", "alias")
    assert ask(x)().charge.cost == 0


def test_a_batch_is_judged_once_and_by_its_whole_size(priced):
    priced.add("rate", "--tokens-per-minute", 6)
    assert len(complete(priced, "rate", [[1] * 4] * 5).choices) == 5
    assert http_refusal(priced, "rate")[1] > 60

    priced.add("credit", balance=0.43)  # a prompt is 0.21, and 3 tokens
    priced.add("quota", "--quota", 7, "--period", "30d")
    for name, refusal in (("credit", openai.RateLimitError), ("quota", openai.BadRequestError)):
        account = priced.cluster.service.bank.account(name)
        with pytest.raises(refusal, match=f"{name} .* all of the request's prompts") as caught:
            complete(priced, name, [[1]] * 4)
        assert "retry-after" not in caught.value.response.headers
        priced.run("set", name, "--max-running", 1)
        with ThreadPoolExecutor(1) as threads, priced.cluster.holding_rounds():
            call = threads.submit(complete, priced, name, [[1]] * 3)
            eventually(lambda: account.held_tokens == 9)  # noqa: B023
        assert (len(call.result().choices), account.held_tokens, account.held_cost) == (3, 0, 0)


def test_a_request_that_is_shed_does_not_count_towards_the_rate(start):
    operator = start(router={"max_queue": 1})
    x, y = operator.add("x"), operator.add("y", "--requests-per-minute", 1)
    with ThreadPoolExecutor(1) as threads, operator.cluster.holding_rounds():
        threads.submit(ask(x, bid=5))
        eventually(lambda: x.status().workers[0].queued)
        assert "full" in failure(ask(y))
        for prompt in ([1], [[1], [2]]):
            with pytest.raises(openai.RateLimitError, match="full"):
                complete(operator, "y", prompt)
    assert ask(y)().token_ids
    assert "at its 1 requests_per_minute" in failure(ask(y))


def test_a_hang_up_pays_for_what_it_used_and_a_failure_for_nothing(priced):
    x, cluster = priced.add("x"), priced.cluster
    engine, account = cluster.engines[0], cluster.service.bank.account("x")
    step, given = engine.step, []
    engine.step = lambda: (
        (time.sleep(0.01) or []) if len(given) == 3 else given.extend(new := step()) or new
    )

    def three_tokens():
        given.clear()
        stream, count = x.stream([1, 2], max_tokens=500, ignore_eos=True), 0
        while count < 3:
            count += len(next(stream).token_ids)
        return stream

    three_tokens().close()
    eventually(lambda: not account.running and idle(x))
    stream = three_tokens()
    cluster.kill(0)
    with pytest.raises(VoleryError, match="UNAVAILABLE"):
        next(stream)
    eventually(lambda: not account.running)
    assert (account.held_tokens, account.held_cost) == (0, 0)
    totals = final_statement(priced)["totals"]
    assert (totals["requests"], totals["cost"]) == (2, 0.32)


def test_a_batch_is_one_request_to_the_caps_and_pays_only_if_it_is_delivered(priced):
    priced.add("x", "--requests-per-minute", 2, "--max-running", 1)
    engine, account = priced.cluster.engines[0], priced.cluster.service.bank.account("x")
    add = engine.add
    engine.add = lambda request, matcher=None: add(
        request._replace(prompt_ids=[x for x in request.prompt_ids if x != 6]), matcher
    )
    assert [x["cost"] for x in complete(priced, "x", [[1], [2], [3]]).charges] == [0.21] * 3
    with pytest.raises(openai.BadRequestError):
        complete(priced, "x", [[1], [2], [6]])
    code, wait_s = http_refusal(priced, "x")
    assert (code, 1 < wait_s <= 30, account.held_cost) == ("rate_limit_exceeded", True, 0)
    totals = final_statement(priced)["totals"]
    assert (totals["requests"], totals["cost"]) == (5, 0.63)


def test_prices_quotas_and_request_rates_are_of_the_whole_cluster(operator):
    cluster, other = operator.cluster, operator.cluster.add_router()
    x = operator.add("x", "--quota", 50, "--period", "30d")
    y = operator.add("y", "--requests-per-minute", 1)
    operator.prices("set", "tiny", *PRICE)
    there = [Client(f"127.0.0.1:{other.grpc_port}", operator.keys[name]) for name in "xy"]
    assert ask(there[1])().charge.cost == 0.22
    eventually(lambda: cluster.service.bank.account("y")._requests.level)
    assert "at its 1 requests_per_minute" in failure(ask(y))

    with ThreadPoolExecutor(1) as threads, cluster.holding_rounds():
        threads.submit(ask(x, ids(48)))
        eventually(lambda: other.bank.account("x").elsewhere.held_tokens)
        assert "quota is held for its open requests" in failure(ask(there[0]))
    assert "has used its quota of 50 tokens" in failure(ask(x))
    eventually(lambda: other.bank.account("x").tenant.used_tokens)
    assert "has used its quota of 50 tokens" in failure(ask(there[0]))
    cluster.stop_router(other)
    assert final_statement(operator)["account"]["used_tokens"] == 50
    code, wait_s = http_refusal(operator, "x")
    assert (code, 29 < wait_s / 86_400 < 30.001) == ("insufficient_quota", True)
    operator.run("set", "x", "--quota", 51)
    assert complete(operator, "x").choices


def test_a_stream_that_has_begun_does_not_wait_for_next_months_quota(operator):
    operator.add("x", "--quota", 1, "--period", "30d")
    engine = operator.cluster.engines[0]
    step, given = engine.step, []
    engine.step = lambda: (time.sleep(0.01) or []) if given else given.extend(new := step()) or new
    client = Client(operator.cluster.address, operator.keys["x"])
    next(stream := client.stream([1], max_tokens=9, ignore_eos=True))
    operator.cluster.restart_router()
    assert "has used its quota" in failure(lambda: next(stream))


def test_tokens_are_billed_when_the_database_is_back(start, postgres):
    operator = start(url := postgres.new_database())
    operator.prices("set", "tiny", *PRICE)
    x = operator.add("x", balance=0.3)
    with postgres.closed(url):
        eventually(lambda: x.status().ledger_away)
        assert [ask(x)().charge.cost for _ in range(2)] == [0.22, 0.22]
        assert "no credit left" in failure(ask(x))
        assert get(operator, operator.keys["x"]).status_code == 503
    eventually(lambda: not x.status().ledger_away)
    statement = final_statement(operator)
    assert (statement["totals"]["cost"], statement["account"]["unpaid"]) == (0.44, 0.14)


def test_a_tenant_reads_its_own_statement_and_no_other(priced, monkeypatch):
    assert get(priced, None).status_code == 401  # even while everyone is served
    for name in "xy":
        priced.add(name)
    own = priced.keys["x"]
    assert [get(priced, own, **q).json()["tenant"] for q in ({}, {"tenant": "x"})] == ["x", "x"]
    assert get(priced, ADMIN_KEY, tenant="y").json()["tenant"] == "y"
    refusals = [get(priced, own, tenant=name, csv="usage") for name in ("y", "nobody")]
    assert {(x.status_code, x.text) for x in refusals} == {(401, refusals[0].text)}
    assert [get(priced, key, tenant="x").status_code for key in (None, "vk-wrong")] == [401, 401]
    assert "UNAUTHENTICATED" in priced.run("statement", "y", "--api-key", own)
    assert "say whose" in priced.run("statement")
    monkeypatch.setenv("VOLERY_API_KEY", own)
    assert [priced.json("statement", *name)["tenant"] for name in ([], ["y"])] == ["x", "y"]

    monkeypatch.setenv("VOLERY_ADMIN_KEY", own)
    for change in (["set", "tiny", "--output", 0], ["set", "other"], ["remove", "tiny"]):
        assert priced.prices(*change).startswith("volery: UNAUTHENTICATED")
    assert json.loads(priced.prices("list", "--json"))["prices"] == [
        {"model": "tiny", "pipeline": "", "prompt": 10_000, "cached": 1000, "output": 100_000}
    ]
    assert "UNAUTHENTICATED" in priced.prices("list", "--api-key", "vk-wrong")
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    priced.run("revoke", "x")
    assert get(priced, own).status_code == 401


def test_a_statement_of_a_span_adds_up_and_is_the_same_by_every_way(start, location, monkeypatch):
    monkeypatch.setattr("volery.router.accounts.statements.PAGE_ENTRIES", 2)
    monkeypatch.setattr("volery.router.accounts.statements.SUMMED_ENTRIES", 4)
    operator = start(location)
    operator.add("x", balance=0)
    with transaction(location) as db:
        for number, day in enumerate(["2026-01-31", "2026-02-01", "2026-02-02", "2026-02-03"], 1):
            now, batch = JANUARY_31 + (number - 1) * 86_400, UsageBatch(number)
            ledger.credit(db, "x", 10_000_000, "=1+1", now)
            charge = Debit("x", 250_000, day, None, "=m", "é")
            ledger.debit(db, [charge], ledger.lock(db, "x"), now)
            batch.add(UsageKey("x", day, "=m"), Usage(1, 10, 4, 5, 10**12))
            batch.add(UsageKey("x", day, "=m", "@p"), Usage(2, 7, 0, 0, 7))
            write_usage(db, "w", batch, now)
    span = {"since": "2026-02-01", "until": "2026-02-03"}
    flags, key = [f"--{name}={day}" for name, day in span.items()], operator.keys["x"]
    statement = get(operator, key, **span).json()
    assert statement == operator.json("statement", "x", *flags)
    assert [x["kind"] for x in statement["entries"]] == ["credit", "charge", "tokens"] * 2
    assert list(statement["totals"].values())[5:] == [8.75, 20, 2, 0.5, 26.25]

    tables = {}
    for name, flag in (("entries", []), ("usage", ["--usage"]), ("summary", ["--summary"])):
        text = get(operator, key, csv=name, **span).content.decode()
        assert text == operator.run("statement", "x", *flags, "--csv", *flag)
        tables[name] = list(csv.reader(io.StringIO(text, newline="")))[1:]
    assert tables["summary"] == [
        ["tokens", "'=m", "", "2", "20", "8", "10", "2"],
        ["tokens", "'=m", "'@p", "4", "14", "0", "0", "0.000000000014"],
        ["auction", "'=m", "", "0", "0", "0", "0", "0.5"],
        ["total", "", "", "6", "34", "8", "10", "2.500000000014"],
    ]
    assert [x[0] for x in tables["usage"]] == ["2026-02-01"] * 2 + ["2026-02-02"] * 2
    assert sum(Decimal(x[3]) for x in tables["entries"]) == Decimal("17.5")
    assert "2.500000000014" in operator.run("statement", "x", *flags)
    assert len(get(operator, key, since="0001-01-01", until="9999-12-31").json()["usage"]) == 8

    noon = "2026-02-01T12:00"
    halves = [get(operator, key, **{end: noon}).json() for end in ("until", "since")]
    assert [list(x["totals"].values())[4:] for x in halves] == [
        [pytest.approx(1.5), 0, 20, 1, 0.5, 18.5],
        [pytest.approx(3.5), 18.5, 20, 3, 0.5, 35],
    ]
    assert [len(x["entries"]) for x in halves] == [5, 7]
    assert [len(x["usage"]) for x in halves] == [4, 6]  # each day that it touches


def test_bad_input_names_its_cause_and_changes_nothing(priced):
    priced.add("x")
    listed = priced.prices("list", "--csv")
    for args, cause in [
        (["set", "tyni", "--prompt", 1], "serves 'tiny', not 'tyni'"),
        (["set", "--pipeline", "none", "--prompt", 1], "pipeline: none is called"),
        (["set", "--prompt", 1], "name a model, a pipeline or both"),
        (["set", "tiny"], "give an amount"),
        (["set", "tiny", "--output", 1, "--prompt", -1], "prompt: must be from 0"),
        (["set", "m" * 513, "--prompt", 1, "--force"], "up to 512 printable characters"),
        (["remove", "other"], "has no price of its own"),
    ]:
        assert cause in priced.prices(*args)
    assert priced.prices("list", "--csv") == listed
    later = json.loads(priced.prices("set", "later", "--prompt", 2, "--force", "--json"))
    assert list(later["prices"][0].values()) == ["later", "", 2, 2, 0]
    for query, cause in [
        ({"since": "May"}, "since: must be like 2026-01-31"),
        ({"since": "2026-02-01", "until": "2026-01-01"}, "not after `until`"),
        ({"csv": "1"}, "csv: must be one of entries, usage, summary"),
        ({"untill": "2026-01-01"}, "did you mean until?"),
    ]:
        reply = get(priced, priced.keys["x"], **query)
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (400, True)
