"""`volery batch`, against a real router and workers, and against a server that misbehaves."""

import contextlib
import json
import os
import pty
import random
import signal
import subprocess
import threading
import time
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import groupby

import pytest
import trustme

from volery.bench.suites.batch.suite import Shape, as_table, compare
from volery.cluster.batch import rows as batch_rows
from volery.cluster.batch.order import prefix_key
from volery.cluster.builtin import specs as builtin
from volery.cluster.cli import main

from support.chats import TAGGED, chat_tokenizer
from support.models import random_model, save
from support.pipelines import everything, request
from support.processes import VOLERY, volery
from support.servers import ADMIN_KEY, LocalCluster, eventually
from support.tenants import Operator

GREEDY = {"temperature": 0, "max_tokens": 2, "ignore_eos": True}


def row(name, url="/v1/completions", **body):
    body = body or {"prompt": f"row {name}"} | GREEDY
    return {"custom_id": str(name), "method": "POST", "url": url, "body": body}


class Batch:
    def __init__(self, folder, capsys):
        self.source, self.target = folder / "in.jsonl", folder / "out.jsonl"
        self._capsys = capsys

    def write(self, rows):
        lines = (x if isinstance(x, str) else json.dumps(x) for x in rows)
        self.source.write_text("".join(f"{x}\n" for x in lines))

    def arguments(self, url, *flags):
        return ["batch", str(self.source), str(self.target), "--url", url, *map(str, flags)]

    def run(self, url, *flags):
        """Its summary, or else its error."""
        status = main(self.arguments(url, "--json", *flags))
        out, err = self._capsys.readouterr()
        return err.splitlines()[-1] if status else json.loads(out)

    def results(self):
        return list(map(json.loads, self.target.read_bytes().splitlines()))

    def names(self):
        return sorted(x["custom_id"] for x in self.results())

    def num_lines(self):
        return self.target.read_bytes().count(b"\n") if self.target.exists() else 0


@pytest.fixture
def batch(tmp_path, capsys):
    return Batch(tmp_path, capsys)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    (tokenizer := chat_tokenizer(TAGGED)).add_tokens(["yes", "no"])
    folder = save(random_model(model_type="llama"), tmp_path_factory.mktemp("batch"))
    tokenizer.save_pretrained(folder)
    specs = builtin.reranker(str(folder), True, "pair"), builtin.embedder(str(folder), True)
    with LocalCluster(folder, 1, [everything(folder)], specs, max_running=16) as cluster:
        yield cluster


class Scripted(BaseHTTPRequestHandler):
    """It answers as the server's `script` says, and then with 200. None is a hang-up."""

    def do_GET(self):
        self._answer(200, {})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append((self.headers, body, self.path))
        answer = self.server.script.pop(0) if self.server.script else 200
        if answer := answer() if callable(answer) else answer:
            status, wait = answer if isinstance(answer, tuple) else (answer, 0)
            error = {"error": {"message": f"it is {status}", "code": None, "type": "some_error"}}
            self._answer(status, body if status == 200 else error, wait)

    def _answer(self, status, body, wait=0):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.send_header("Retry-After", str(wait))
            self.end_headers()
            self.wfile.write(json.dumps(body, indent=1).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.script, server.calls = [], []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_each_route_answers_as_it_does_alone(batch, cluster):
    chat = {"messages": [{"role": "user", "content": "né 🦉"}]} | GREEDY
    rows = [
        row("choices", "/v1/chat/completions", **chat),
        row("usage", prompt="hi", **GREEDY),
        row("data", "/v1/embeddings", input=["a", "b"]),
        row("results", "/v1/rerank", model="reranker", query="q", documents=["d", "e"]),
        row("outputs", "/v1/pipelines/everything", inputs=request()),
    ]
    batch.write([*rows, row("streamed", "/v1/chat/completions", **chat, stream=True)])
    summary = batch.run(f"{cluster.url}/v1/", "--concurrency", 1)
    results = {x["custom_id"]: x for x in batch.results()}
    assert (summary["succeeded"], summary["output_tokens"]) == (6, 6)
    for given in rows:
        result = results[name := given["custom_id"]]
        assert result.keys() == {"id", "custom_id", "response", "error"}
        assert (result["response"]["status_code"], result["error"]) == (200, None)
        assert (
            result["response"]["body"][name] == cluster.post(given["url"], given["body"])[1][name]
        )
    streamed, whole = (results[x]["response"]["body"] for x in ("streamed", "choices"))
    assert streamed["choices"] == whole["choices"]


@pytest.mark.parametrize("url", ["/v1/responses", "/v1/messages"])
def test_rows_of_the_translated_routes_are_answered_in_order_of_prefix(batch, cluster, url):
    def body(number):
        system, text = f"{number % 3} " * 60, f"{number}"
        if url == "/v1/responses":
            return {"instructions": system, "input": text, "max_output_tokens": 16}
        return {"system": system, "messages": [{"role": "user", "content": text}], "max_tokens": 2}

    batch.write(row(i, url, **body(i)) for i in range(9))
    cluster.run(cluster.service.monitor.count())
    cluster.log_lines.clear()
    summary = batch.run(cluster.url, "--concurrency", 1)
    assert summary["succeeded"] == 9
    assert len(list(groupby(int(x["custom_id"]) % 3 for x in batch.results()))) == 3
    eventually(lambda: cluster.run(cluster.service.monitor.count()) or len(cluster.log_lines) == 9)
    assert all(x["background"] for x in cluster.log_lines)
    for name in ("prompt_tokens", "cached_tokens", "output_tokens"):
        assert summary[name] == sum(x.get(name, 0) for x in cluster.log_lines) > 0


def test_a_tenant_with_no_credit_stops_the_run(batch, cluster, capsys, monkeypatch):
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    with LocalCluster(cluster.folder) as priced:
        (operator := Operator(priced, capsys)).prices("set", "tiny", "--prompt", 10_000)
        operator.add("poor", balance=0)
        for url in ("/v1/chat/completions", "/v1/messages"):
            batch.write([row(0, url, messages=[{"role": "user", "content": "a"}], max_tokens=1)])
            assert "no credit left" in batch.run(priced.url, "--api-key", operator.keys["poor"])
            assert batch.names() == []


def test_a_row_that_gives_a_zero_is_not_made_background(batch, server):
    given = [{"priority": 0}, {"bid": 0}, {"value": 0}, {"bid": None}]
    batch.write(row(i, **body) for i, body in enumerate(given))
    batch.run(server.url, "--no-reorder", "--concurrency", 1)
    assert [body.get("priority") for _, body, _ in server.calls] == [0, None, None, 1]


def test_a_bad_row_has_its_own_result(batch, cluster, monkeypatch):
    monkeypatch.setattr(batch_rows, "MAX_LINE_BYTES", 2000)
    monkeypatch.setattr(batch_rows, "MAX_REQUEST_BYTES", 1000)
    bad = [
        ("invalid_json_line", '{"custom_id": "torn'),
        ("invalid_json_line", '{"custom_id": "torn'),
        ("invalid_json_line", "[]"),
        ("invalid_custom_id", row(0) | {"custom_id": None}),
        ("duplicate_custom_id", row("first")),
        ("invalid_method", row(1) | {"method": "GET"}),
        ("invalid_url", row(2, "/v1/pipelines/../unload_lora_adapter")),
        ("invalid_url", row(3, [])),
        ("invalid_body", row(4) | {"body": "hi"}),
        ("invalid_body", row(5, prompt=json.loads("[" * 300 + "]" * 300))),
        ("too_large", row(6, prompt="a" * 1500)),
        ("too_large", row(7, prompt="a" * 5000)),
        ("invalid_request_error", row(8, prompt="a", temperature=-1)),
        ("model_not_found", row(9, prompt="a", model="another")),
    ]
    batch.write([row("first"), *(x for _, x in bad), row("last")])
    for resumed in (0, 16):
        summary = batch.run(cluster.url)
        assert (summary["succeeded"], summary["failed"], summary["resumed"]) == (2, 14, resumed)
        errors = [x["error"] for x in batch.results() if x["error"]]
        found = sorted((x["line"], x["code"]) for x in errors)
        assert found == [(line, code) for line, (code, _) in enumerate(bad, 2)]


@pytest.mark.parametrize("count", [400, pytest.param(10_000, marks=pytest.mark.slow)])
def test_a_batch_that_is_killed_twice_gives_each_result_once(batch, cluster, count):
    batch.write(row(i, prompt=f"row {i}", echo=True, **GREEDY) for i in range(count))
    command = [VOLERY, *batch.arguments(cluster.url, "--concurrency", 16)]
    for lines in (count // 10, count // 4):
        with subprocess.Popen(command) as process:
            eventually(lambda lines=lines: batch.num_lines() >= lines, 300)
            process.kill()
        assert process.returncode == -signal.SIGKILL
    kept = batch.target.read_bytes().rpartition(b"\n")[0]
    assert count // 4 <= batch.run(cluster.url)["resumed"] < count
    assert batch.target.read_bytes().startswith(kept)
    assert batch.names() == sorted(map(str, range(count)))
    for result in batch.results():
        text = result["response"]["body"]["choices"][0]["text"]
        assert text.startswith(f"row {result['custom_id']}")


def test_a_request_is_served_while_a_batch_holds_every_place(batch, cluster):
    batch.write(row(i, prompt=f"{i}", **GREEDY | {"max_tokens": 40}) for i in range(64))
    (engine,) = cluster.engines
    step, scheduler = engine.step, engine.scheduler

    def step_only_to_fill_the_batch_or_for_another():
        fills = scheduler.num_running < 16 <= scheduler.num_running + scheduler.num_waiting
        another = scheduler.queue or any(
            not x.precedence.background for x in reversed(scheduler.batch)
        )
        return step() if fills or another else time.sleep(0.01) or []

    engine.step = step_only_to_fill_the_batch_or_for_another
    with subprocess.Popen([VOLERY, *batch.arguments(cluster.url)]) as process:
        try:
            eventually(lambda: scheduler.num_running == 16, 120)
            status, _ = cluster.post("/v1/completions", {"prompt": "now"} | GREEDY)
            assert (status, batch.num_lines()) == (200, 0)
        finally:
            del engine.step
    assert (process.returncode, batch.num_lines()) == (0, 64)


def test_shuffled_few_shot_rows_compute_each_prefix_about_once(cluster):
    shape = Shape(tasks=12, rows_per_task=6, shots=3, output_tokens=1, concurrency=4)
    report = compare(cluster.url, shape)
    plain, ordered = (x["prompt_tokens"] - x["cached_tokens"] for x in report["runs"])
    assert plain > 2 * ordered
    assert (report["same_answers"], as_table(report).row_count) == (72, 2)


def test_the_order_keeps_each_branch_of_the_prefix_tree_together():
    def body(*path):
        model, *parts = path
        system = "".join(f"{x}" * size for x, size in zip(parts, (4000, 800, 100), strict=True))
        return {"messages": [{"role": "system", "content": system}], "model": f"{model}"}

    paths = [(a, b, c, d) for a in range(2) for b in range(3) for c in range(4) for d in range(5)]
    random.Random(0).shuffle(paths)
    paths.sort(key=lambda path: prefix_key("/v1/chat/completions", body(*path)))
    assert [len(list(groupby(x[:depth] for x in paths))) for depth in (1, 2, 3)] == [2, 6, 24]


@pytest.mark.parametrize("kept", [0, 3, 40, -2, -1])
@pytest.mark.parametrize("zeros", [b"", b"\0" * 9])
def test_a_torn_last_line_is_done_again(batch, server, kept, zeros):
    batch.write(map(row, range(3)))
    batch.run(server.url)
    *whole, last = batch.target.read_bytes().splitlines(keepends=True)
    batch.target.write_bytes(b"".join(whole) + last[:kept] + zeros)
    batch.write(map(row, range(4)))
    assert batch.run(server.url)["resumed"] == 2 + (kept == -1 and not zeros)
    assert batch.names() == list("0123")


def test_rows_may_be_moved_added_and_saved_otherwise(batch, server):
    batch.write(map(row, range(3)))
    batch.run(server.url)
    lines = [json.dumps(row(i)) for i in (3, 2, 0, 1)]
    batch.source.write_text("\r\n\r\n".join(lines), "utf-8-sig")
    assert (batch.run(server.url)["resumed"], len(server.calls)) == (3, 4)
    assert batch.names() == list("0123")


def test_an_output_that_is_not_this_inputs_is_left_as_it_is(batch, server):
    batch.write(map(row, range(3)))
    batch.run(server.url)
    ours = batch.target.read_bytes()
    batch.write([row(0), row(1, prompt="changed"), row(2)])
    for text, problem in (
        (ours + b'{"id', "(custom_id '1') has changed"),
        (b"my notes", "line 1: not a result"),
        (b'{"id":"batch_req_1","error":null}\n', "line 1: not a result"),
        (ours[:40] + b"\n" + ours, "line 1: not a result"),
    ):
        batch.target.write_bytes(text)
        assert problem in batch.run(server.url, "--retry-failed")
        assert batch.target.read_bytes() == text
    batch.target.unlink()
    batch.target.hardlink_to(batch.source)
    assert "both the input and the output" in batch.run(server.url)


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"\n", "has no rows"),
        (json.dumps([row(0)], indent=1).encode(), "no row that can be sent; line 1: not a JSON"),
        (json.dumps(row(0)).encode("utf-16"), "is UTF-16"),
    ],
)
def test_a_file_of_another_kind_is_refused_whole(batch, server, data, problem):
    batch.source.write_bytes(data)
    assert problem in batch.run(server.url)
    assert not batch.target.exists()


def test_a_response_is_stored_only_if_its_row_asks(batch, server):
    batch.write([row(0, "/v1/responses", input="a"), row(1, "/v1/responses", store=True)])
    batch.run(server.url, "--no-reorder", "--concurrency", 1)
    assert [body["store"] for _, body, _ in server.calls] == [False, True]


def test_failed_rows_are_run_again_only_if_asked(batch, server):
    batch.write([row(0), row(1), "{", row(3)])
    server.script += [200, 500]
    assert batch.run(server.url, "--concurrency", 1)["failed"] == 2
    batch.write(map(row, range(4)))
    assert "give --retry-failed" in batch.run(server.url)
    batch.target.chmod(0o600)
    summary = batch.run(server.url, "--retry-failed")
    assert (summary["resumed"], summary["succeeded"], batch.names()) == (2, 4, list("0123"))
    assert (len(server.calls), batch.target.stat().st_mode & 0o777) == (5, 0o600)


def test_a_run_in_which_every_row_fails_says_so(batch, server):
    batch.write([row(0)])
    server.script += [404]
    assert "every row failed" in batch.run(server.url)


def test_an_input_that_changes_under_a_run_stops_it(batch, server):
    batch.write(row(i, prompt="a" * 200_000) for i in range(2))
    server.script += [lambda: batch.write(row(i, prompt="b" * 200_000) for i in range(2)) or 200]
    assert "changed during the run" in batch.run(server.url, "--concurrency", 1)
    assert batch.names() == ["0"]


def test_a_row_keeps_its_idempotency_key_over_retries_and_runs(batch, server):
    batch.write([row(0), row(1, prompt="own", bid=2)])
    server.script += [429, 503, None, 401]
    flags = "--concurrency", 1, "--api-key", "the-key"
    assert "refuses the key: it is 401" in batch.run(server.url, *flags)
    assert (batch.names(), batch.run(server.url, *flags)["succeeded"]) == ([], 2)
    assert list(Counter(x["Idempotency-Key"] for x, *_ in server.calls).values()) == [5, 1]
    assert {x["Authorization"] for x, *_ in server.calls} == {"Bearer the-key"}
    assert [x.get("priority") for _, x, _ in server.calls] == [1] * 5 + [None]


@pytest.mark.parametrize(
    ("answer", "problem"),
    [(None, "gave no result"), (503, "it is 503"), ((429, 86_400), "86,400 s"), (307, "HTTP 307")],
)
def test_a_lost_cluster_stops_the_run_and_spoils_no_row(batch, server, answer, problem):
    batch.write(map(row, range(3)))
    server.script += [429, 200, answer]
    assert problem in batch.run(server.url, "--concurrency", 1, "--retry-s", 0)
    assert (batch.names(), batch.run(server.url)["succeeded"]) == (["0"], 3)


def test_a_run_outlives_its_router_and_a_full_queue(batch, tiny):
    batch.write(map(row, range(120)))
    with LocalCluster(tiny[1], router={"max_queue": 4}, max_running=2) as cluster:

        def restart():
            eventually(batch.num_lines)
            cluster.restart_router()

        (thread := threading.Thread(target=restart)).start()
        summary = batch.run(cluster.url, "--concurrency", 60)
        thread.join()
    assert (summary["succeeded"], len(set(batch.names()))) == (120, 120)
    assert summary["retries"]


def test_on_a_terminal_it_draws_a_bar_keeps_a_second_run_out_and_stops_at_a_signal(batch, server):
    batch.write(map(row, range(3)))
    server.script += [200, (ended := threading.Event()).wait]
    screen, terminal = pty.openpty()
    with subprocess.Popen(
        [VOLERY, *batch.arguments(server.url, "--concurrency", 1)],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm"},
    ) as process:
        shown = b""
        while b"1 of 3 rows" not in shown:
            shown += os.read(screen, 4096)
        assert "another run is writing" in batch.run(server.url)
        process.send_signal(signal.SIGTERM)
        assert process.stdout.read() == b"1 of 3 rows, 0 failed\n"
    server.script.clear()
    ended.set()
    for end in (screen, terminal):
        os.close(end)
    assert (process.returncode, "━".encode() in shown, batch.names()) == (130, True, ["0"])


def test_a_proxy_is_used_for_other_hosts_only(batch, server, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", server.url)
    for count, url in enumerate((server.url, "http://cluster.invalid"), 1):
        batch.write(map(row, range(count)))
        batch.run(url)
    paths = [path for *_, path in server.calls]
    assert paths == ["/v1/completions", "http://cluster.invalid/v1/completions"]


def test_mutual_tls(batch, tiny, tmp_path):
    (authority := trustme.CA()).cert_pem.write_to_path(ca := str(tmp_path / "ca"))
    both = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    both.write_to_path(own := str(tmp_path / "own"))
    batch.write([row(0)])
    tls = {"tls_cert": own, "tls_key": own, "tls_client_ca": ca}
    with LocalCluster(tiny[1], api_options=tls) as cluster:
        url = cluster.url.replace("http", "https")
        assert "CERTIFICATE_VERIFY_FAILED" in batch.run(url)
        assert "no cluster answers" in batch.run(url, "--tls-ca", ca)
        assert batch.run(url, "--tls-ca", ca, "--tls-cert", own, "--tls-key", own)["succeeded"]


@pytest.mark.slow
def test_it_starts_a_cluster_of_its_own_only_if_there_is_work(batch, tiny):
    batch.write(map(row, range(20)))
    flags = "--json", "--serve", tiny[1], "--kv-tokens", 1024, "--dashboard-port", 0
    for resumed in (0, 20):
        result = volery("batch", batch.source, batch.target, *flags)
        assert result.returncode == 0, result.stderr
        summary = json.loads(result.stdout)
        assert (summary["succeeded"], summary["resumed"]) == (20, resumed)
        assert [x in result.stderr for x in ("ready:", "dashboard: open")] == [not resumed] * 2
