"""`volery serve` on a real Ray, with the real model."""

import csv
import json
import os
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import Request, urlopen

import openai
import psutil
import pytest
import yaml

from volery.client import Client
from volery.cluster.home import home

from support.engines import ids
from support.ledgers import audit
from support.models import REAL_MODEL
from support.oracle import assert_greedy
from support.pipelines import EXAMPLES, assert_same, data_file, log_probability, yes_probability
from support.processes import FREE_PORTS, Served, volery
from support.servers import eventually, idle


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def example_text(pipeline, node):
    return yaml.safe_load((EXAMPLES / f"{pipeline}.yaml").read_text())["nodes"][node]["text"]


class TestOneCluster:
    """These share a cluster, and the last one ends it."""

    @pytest.fixture(scope="class")
    @staticmethod
    def served(fence, real):  # that fixture has cached the model
        flags = "--workers", 2, "--kv-tokens", 2048, "--device", "cpu"
        pipelines = [f"--pipeline={EXAMPLES / name}.yaml" for name in ("rerank", "recommend")]
        with Served(REAL_MODEL, *flags, *pipelines, env=fence.env) as served:
            yield served

    @pytest.fixture
    def client(self, served):
        with Client(served.address) as client:
            yield client

    def test_both_workers_give_the_tokens_of_transformers(self, served, client, real):
        model, tokenizer = real
        prompts = [f"{n} times {n} is" for n in range(2, 10)]
        with ThreadPoolExecutor(8) as threads:
            replies = list(
                threads.map(lambda p: client.generate(p, temperature=0, max_tokens=16), prompts)
            )
        assert len({reply.worker for reply in replies}) == 2
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_greedy(model, tokenizer.encode(prompt), reply.token_ids)
            assert reply.text == tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        assert "c++ kernels" in served.ready

    def test_openais_client_gets_the_tokens_of_grpc(self, served, client):
        messages = [{"role": "user", "content": "Name a bird."}]
        http = openai.OpenAI(base_url=f"{served.url}/v1", api_key="none")
        asked = {"seed": 1, "max_tokens": 8}
        chunks = http.chat.completions.create(
            model=REAL_MODEL, messages=messages, stream=True, **asked
        )
        assert (
            "".join(x.choices[0].delta.content for x in chunks)
            == client.chat(messages, **asked).text
        )
        body = {"query": "Where do puffins nest?", "documents": ["Ice is cold.", "On sea cliffs."]}
        ranked = http.post("/rerank", body=body, cast_to=object)["results"]
        assert_same(
            [x["relevance_score"] for x in ranked],
            sorted(client.run("rerank", **body)["scores"])[::-1],
        )

    def test_the_commands(self, served, client):
        flags = "--address", served.address, "--temperature", 0, "--max-tokens"
        assert volery("generate", "The capital of France is", *flags, 2).stdout == " Paris.\n"
        piped = volery(
            "generate", *flags, 1, "--json", "--logprobs", 1, stdin="The capital of France is"
        )
        assert json.loads(piped.stdout)["logprobs"][0]["top"][0]["text"] == " Paris"

        turns = volery(
            "chat", *flags, 20, "--json", stdin="What is the capital of Italy?\n\nWhy?\n"
        )
        first, second = map(json.loads, turns.stdout.splitlines())
        assert "Rome" in first["text"]
        assert second["prompt_tokens"] > first["prompt_tokens"] + len(first["token_ids"])

        refused = volery("generate", "x", *flags, 5000)
        assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
        assert "INVALID_ARGUMENT: max_tokens" in refused.stderr

        eventually(lambda: idle(client))
        workers = json.loads(volery("status", "--address", served.address, "--json").stdout)[
            "workers"
        ]
        assert [(w["running"], w["waiting"], w["kv_blocks_in_use"]) for w in workers] == [
            (0, 0, 0)
        ] * 2
        assert {w["pid"] for w in workers} < {p.pid for p in served.descendants()}
        assert [(w["batching"], w["tip_tokens"], w["stop_share"]) for w in workers] == [
            ("bandit", 0, 0)
        ] * 2
        table = volery("status", "--address", served.address).stdout
        assert all(word in table for word in (workers[0]["id"], "bandit", "STOP share", "rerank"))

    def test_it_says_how_to_open_the_dashboard_and_puts_its_grafana_file_beside_rays(self, served):
        url, file = served.dashboard()
        headers = {"Authorization": f"Bearer {Path(file).read_text().strip()}"}
        with urlopen(Request(f"{url}/api/version", headers=headers)) as reply:
            session = Path("/tmp/ray") / json.load(reply)["session_name"]
        names = {x.name for x in (session / "metrics/grafana/dashboards").iterdir()}
        assert {"volery.json", "serve_grafana_dashboard.json"} <= names

    def test_xquad_paragraphs_get_the_scores_of_transformers(self, served, client, real):
        assert re.search(r"rerank \((compiled|eager until it is compiled)\)", served.ready)
        articles = json.loads(data_file("xquad/xquad.en.json").read_text())["data"]
        documents = [article["paragraphs"][0]["context"] for article in articles[:6]]
        query = articles[0]["paragraphs"][0]["qas"][0]["question"]
        (model, tokenizer), text = real, example_text("rerank", "pairs")
        prompts = tokenizer([text.format(query=query, documents=x) for x in documents])["input_ids"]
        labels = tokenizer.convert_tokens_to_ids(["Yes", "No"])
        expected = [yes_probability(model, prompt, labels) for prompt in prompts]
        assert_same(client.run("rerank", query=query, documents=documents)["scores"], expected)

    def test_a_search_among_the_goodbooks_titles(self, served, client, real, tmp_path):
        with data_file("goodbooks/books.csv").open(encoding="utf-8") as file:
            titles = [row["title"] for row in csv.DictReader(file)]
        (tmp_path / "titles.txt").write_text("\n".join(titles), "utf-8-sig", newline="\r\n")
        swap = volery(
            "catalogue", "recommend", tmp_path / "titles.txt", "--address", served.address
        )
        assert f"{len({title.strip() for title in titles}):,} items" in swap.stdout

        (model, tokenizer), query = real, "a boy wizard at school"
        result = client.run("recommend", query=query)
        assert len(set(result["items"]) & {title.strip() for title in titles}) == 8
        prompt = tokenizer.encode(example_text("recommend", "request").format(query=query))
        spelt = [tokenizer.encode(item) + tokenizer.encode('"') for item in result["items"]]
        assert_same(result["scores"], [log_probability(model, prompt, x) / len(x) for x in spelt])
        others = client.run("recommend", query=query, exclude=result["items"])["items"]
        assert len(set(others) - set(result["items"])) == 8

    def test_a_killed_workers_stream_goes_on_and_it_is_replaced(self, client, tmp_path, real):
        (tmp_path / "one.txt").write_text("Kim")
        catalogue = client.replace_catalogue("recommend", tmp_path / "one.txt")
        stream = client.stream("Once", max_tokens=60, temperature=0, ignore_eos=True)
        first = next(stream)
        os.kill(
            next(w.pid for w in client.status().workers if w.id == first.worker), signal.SIGKILL
        )
        tokens = [token for piece in (first, *stream) for token in piece.token_ids]
        assert (len(tokens), client.status().moves) == (60, 1)
        assert_greedy(real[0], real[1].encode("Once"), tokens)
        eventually(lambda: len(client.status().workers) == 2, seconds=120)
        assert [w.pipelines[1].catalogues for w in client.status().workers] == [[catalogue]] * 2

    def test_a_router_that_is_killed_under_load_loses_no_request_cache_or_credit(self, served):
        add = "--balance", 100, "--json", "--address", served.address
        keys = [json.loads(volery("tenants", "add", x, *add).stdout)["api_key"] for x in "xy"]
        reported = {}

        def pay(number):
            with Client(served.address, keys[number % 2], retry_s=120) as tenant:
                options = {"bid": 1 + number / 100, "request_id": str(number), "max_tokens": 1}
                if paid := tenant.generate(warm[:48] + ids(52, number), **options).charge.payment:
                    reported[str(number)] = round(paid * 1e6)

        with Client(served.address, keys[0]) as tenant:
            tenant.generate(warm := ids(100, -1), max_tokens=1)
            workers = {w.id for w in tenant.status().workers}
        router = served.router()
        with ThreadPoolExecutor(64) as threads:
            calls = [threads.submit(pay, number) for number in range(64)]
            eventually(lambda: len(reported) >= 3, seconds=120)
            router.kill()
        assert [call.exception() for call in calls] == [None] * 64  # the clients tried again
        assert reported.items() <= audit(home() / "volery.db")[1].items()
        with Client(served.address, keys[0]) as tenant:
            assert {w.id for w in tenant.status().workers if w.kv_blocks_indexed} == workers
        assert not any(secret in served.log() for secret in (*keys, "capital of France"))
        listing = "tenants", "list", "--json", "--address", served.address
        tenants = json.loads(eventually(lambda: volery(*listing).stdout, seconds=120))["tenants"]
        assert {x["name"]: round(x["balance"] * 1e6) for x in tenants} == audit(
            home() / "volery.db"
        )[0]

    def test_from_its_start_it_has_tried_to_reach_nothing_but_loopback(self, served, fence):
        served.dashboard()
        assert fence.attempts() == {"loopback"}

    def test_ctrl_c_leaves_no_process(self, served):
        processes = served.descendants()
        assert len(processes) > 5
        assert served.press_ctrl_c() == 0
        assert alive(processes) == []
        assert served.process.stdout.read() == ""


def one_line(result):
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def test_a_wrong_model_name_is_one_line():
    offline = {"HF_HUB_OFFLINE": "1"}
    for name in ("nobody/no-such-model", "not a name", "./no/such/folder"):
        assert repr(name) in one_line(volery("serve", name, *FREE_PORTS, env=offline))


@pytest.mark.parametrize("flag", ["--grpc-port", "--http-port", "--dashboard-port"])
def test_a_busy_port_is_one_line_even_if_its_owner_would_share_it(flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as owner:
        port = owner.getsockname()[1]
        line = one_line(volery("serve", REAL_MODEL, *FREE_PORTS, flag, port))
    assert f"cannot listen on 127.0.0.1:{port}" in line


def test_another_address_needs_keys_or_a_flag():
    assert "--allow-no-keys" in one_line(
        volery("serve", REAL_MODEL, *FREE_PORTS, "--host", "0.0.0.0", "--ledger", ":memory:")
    )


def test_a_faulty_pipeline_file_is_one_line(tmp_path):
    (tmp_path / "p.yaml").write_text(
        (EXAMPLES / "rerank.yaml").read_text().replace("labels", "lables")
    )
    line = one_line(volery("serve", REAL_MODEL, *FREE_PORTS, "--pipeline", tmp_path / "p.yaml"))
    assert line.endswith("nodes.relevance.lables: unknown key; did you mean labels?")


def test_a_client_with_no_cluster_is_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert one_line(volery("status", "--address", address)).endswith(f"answers at {address}")


def test_a_worker_that_cannot_start_ends_the_command_with_the_cause(tiny):
    result = volery("serve", tiny[1], *FREE_PORTS, "--kv-tokens", 10**13)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.splitlines()[-1].startswith("volery: kv_tokens 10000000000000 needs")
    assert "Traceback" not in result.stderr
