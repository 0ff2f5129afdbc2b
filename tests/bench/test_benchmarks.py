"""The benchmarks run, and their contenders do the same work. Nothing here asserts a time."""

import json
import os
import subprocess
import sys
from itertools import accumulate
from pathlib import Path
from statistics import fmean

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from volery.bench.baselines import on_library
from volery.bench.baselines.floors import useful_flops
from volery.bench.baselines.library_host import LIBRARIES
from volery.bench.baselines.on_server import Server
from volery.bench.harness import on_engine, on_pipelines
from volery.bench.harness.rates import Limits, highest_rate
from volery.bench.suites.engine.suite import run_benchmark
from volery.bench.suites.feather import suite as feather
from volery.bench.suites.gpu import suite as gpu
from volery.bench.suites.pipelines.suite import PipelineBench, as_table
from volery.bench.suites.router import costs
from volery.bench.workloads.models import TINY, model_of, random_peer
from volery.bench.workloads.synthetic import WORKLOADS, Draws, Generation, Ranking, search_50
from volery.common.hub import SMALL_MODEL, find_model
from volery.protos.api.errors import SetupError
from volery.workers import Engine, EngineOptions
from volery.workers.models.config import parse_config

from support.engines import load
from support.models import BOS, FAMILIES, random_model, save
from support.oracle import logits_of
from support.processes import volery
from support.servers import LocalCluster


def test_every_contender_gives_the_engines_tokens(tmp_path):
    model = random_model(**FAMILIES["llama3"], vocab_size=300)
    result = volery("bench", "engine", save(model, tmp_path), "--scale", 0.1, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert list(report["workloads"]) == list(WORKLOADS)
    for rows in report["workloads"].values():
        assert len(rows) > 1
        assert [row["agreement"] for row in rows] == [1] * len(rows)
    assert "round 1 of 1: transformers, continuous" in result.stderr


@pytest.mark.slow
def test_the_pipeline_benchmark_has_every_part(tiny):
    limits = "--mean-ms", 1000, "--p99-ms", 1000, "--seconds", 0.01
    result = volery("bench", "pipelines", tiny[1], "--scale", 0.1, "--rounds", 1, *limits, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert [row["agreement"] for row in report["rank"]["rows"] + report["beam"]["rows"]] == [1] * 8
    assert {report[part]["form"] for part in ("rank", "beam", "service")} == {"compiled"}
    assert len(report["memory"]["bytes_each_100"]) == 10
    assert as_table(report).row_count >= 8


def test_the_router_benchmark_has_both_fronts(tiny):
    result = volery("bench", "router", tiny[1], "--scale", 0.02, "--json")
    assert result.returncode == 0, result.stderr
    assert [x["front"] for x in json.loads(result.stdout)["fronts"]] == ["gRPC", "HTTP"]


def test_no_fleet_is_planned_from_a_round_that_noise_has_spoilt():
    """37 routers are each 68% busy at these costs, and 36 just over 70%."""
    usual = {"frame": 40, "cache_event": 2, "request": 2000}
    usual |= {"prompt_token": 3, "token": 1, "message": 100}
    spoilt, slow = usual | {"message": -15}, usual | {"message": 400}
    found = costs.medians([{"gRPC": x} for x in (spoilt, slow, usual, slow, spoilt)])["gRPC"]
    assert costs.estimate(found) == {"routers": 37, "tokenising_cores": 24}
    assert costs.estimate(spoilt) == {"routers": None, "tokenising_cores": None}


def test_the_adapters_benchmark_has_a_row_for_each_mix(tiny):
    report = json.loads(volery("bench", "adapters", tiny[1], "--scale", 0.1, "--json").stdout)
    names = ["the base", "one adapter", "8 adapters and the base"]
    assert [x["contender"] for x in report["rows"]] == names


@pytest.mark.slow
def test_the_routers_costs_are_all_found(tiny):
    result = volery("bench", "router", tiny[1], "--costs", "--scale", 0.05, "--rounds", 2, "--json")
    names = {"frame", "cache_event", "request", "prompt_token", "token", "message"}
    assert [x.keys() for x in json.loads(result.stdout)["microseconds"].values()] == [names] * 2


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_chaos_and_overload_lose_nothing():
    result = volery(
        "bench",
        "chaos",
        "--requests",
        120,
        "--kills",
        1,
        "--routers",
        2,
        "--router-kills",
        1,
        "--json",
    )
    report = json.loads(result.stdout)
    assert (result.returncode, report["lost"], report["wrong"], report["moves"] > 0) == (
        0,
        [],
        0,
        True,
    )
    flags = "--seconds", 10, "--workers", 1, "--cases", "header|gRPC n:", "--requests", 100
    report = json.loads(volery("bench", "overload", *flags, "--json").stdout)
    assert (report["refused"] > 0, report["failures"], report["idle_after"]) == (True, [], True)
    limits = report["limits"]
    assert (len(limits["cases"]), limits["wrong"], limits["all_lived"]) == (4, [], True)
    assert (len(report["memory"]["router_mb"]), report["memory"]["failures"]) == (10, [])


def test_the_feather_benchmark_has_every_part(tmp_path):
    model = save(
        random_model(**FAMILIES["qwen2"], max_position_embeddings=1024), tmp_path / "model"
    )
    rows = (json.dumps({"question": f"{i} + {i}?", "answer": str(2 * i)}) for i in range(48))
    (tmp_path / "sums.jsonl").write_text("\n".join(rows))
    files = "--gsm8k", tmp_path / "sums.jsonl", "--plot", tmp_path / "plot.png"
    result = volery("bench", "feather", model, "--scale", 0.25, *files, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert list(report["workloads"]) == ["tight", "roomy", "unshared", "long", "gsm8k"]
    assert {row["agreement"] for rows in report["workloads"].values() for row in rows} == {1}
    hits = {row["contender"]: row["hit_rate"] for row in report["workloads"]["tight"]}
    assert hits["fcfs"] < 0.2 < 0.85 < min(hits["bandit"], hits["longest-prefix"])
    assert report["scheduler"]["step"]["running"] == 64
    assert feather.as_table(report).row_count == 5 * 7 + 6 * 3
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_highest_rate_is_that_of_queueing_theory():
    """One server that takes 10 ms has a mean latency of 20 ms when it is two thirds busy."""

    def queue(arrivals):
        ends = list(accumulate(arrivals, lambda free, at: max(free, at) + 0.01, initial=0))[1:]
        return [end - at for end, at in zip(ends, arrivals, strict=True)]

    best = highest_rate(queue, Limits(seconds=70))["best"]
    assert best["requests_per_s"] == pytest.approx(200 / 3, rel=0.05)
    assert highest_rate(queue, Limits(p99_ms=25, seconds=70))["best"]["requests_per_s"] < 30
    assert highest_rate(queue, Limits(mean_ms=9))["best"] is None


def test_useful_flops_are_those_that_torch_counts():
    """For one candidate nothing is shared or masked, except that the peer scores every pair."""
    peer, work = random_peer(TINY, torch.device("cpu")), Ranking([1] * 30, [[2] * 10])
    peer.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        peer.model(torch.tensor([work.prefix + work.candidates[0]]))
    hidden_pairs, head = 2 * 4 * 32 * (40 * 39 / 2), 2 * 8 * 64
    expected = counter.get_total_flops() - hidden_pairs + head
    assert useful_flops(parse_config(dict(TINY)), work) == pytest.approx(expected, rel=1e-3)


def test_no_workload_finds_another_in_the_cache(tiny, monkeypatch):
    hits, generate = [], Engine.generate

    def spy(*args):
        outputs = generate(*args)
        hits.append(outputs[0].cached_tokens)
        return outputs

    monkeypatch.setattr(Engine, "generate", spy)
    monkeypatch.setattr("volery.bench.baselines.on_transformers.modes", lambda *_: {})
    run_benchmark(str(tiny[1]), ["chat", "rank", "single"], rounds=2, scale=1)
    assert hits[2:] == [0] * 9  # after the two calls that measure memory


@pytest.mark.parametrize(("padded", "rows"), [(True, 2 * 9 + 2 * 5), (False, 1 + 9 + 5 + 2)])
def test_static_batches_wait_for_their_longest_row(tiny, monkeypatch, padded, rows):
    engine, sizes = load(tiny[1]), []
    run = engine.runner.run
    monkeypatch.setattr(
        engine.runner, "run", lambda step: sizes.append(len(step.chunks)) or run(step)
    )
    work = Generation([[1], [2], [3], [4]], [1, 9, 5, 2])
    results = on_engine.static_batches(engine, work, slots=2, padded=padded)
    assert list(map(len, results)) == work.output_lengths
    assert (len(sizes), sum(sizes)) == (9 + 5, rows)


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_the_gpu_script_runs_whole_in_its_tiny_mode(tmp_path):
    pytest.importorskip("triton", reason="Triton exists on Linux only")
    command = [sys.executable, "-m", "volery.bench.gpu", "--tiny"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads((tmp_path / "volery-gpu.json").read_text())
    assert [part.get("error") for part in report["parts"].values()] == [None] * len(gpu.PARTS)
    assert result.returncode == 0
    assert "says nothing of a GPU" in report["mode"]


def test_a_catalogue_search_of_the_gpu_script_finds_its_items():
    work = search_50(Draws(TINY["vocab_size"], 0, 0.05))
    model = model_of(random_peer(TINY, torch.device("cpu")), TINY)
    found = on_pipelines.run(PipelineBench(model).eager(work), work)
    assert found
    assert {*map(tuple, found)} <= {*work.semantic_ids}


def test_a_part_that_fails_or_overruns_does_not_stop_the_others(tmp_path):
    limits = {"no_such_part": 120, "accuracy": 0.01, "machine": 120}
    gpu.run_parts(limits, tiny=True, output=tmp_path / "report.json")
    crashed, stopped, fine = json.loads((tmp_path / "report.json").read_text())["parts"].values()
    assert "has no part no_such_part" in crashed["error"]
    assert "stopped after" in stopped["error"]
    assert [crashed["ok"], stopped["ok"], fine["ok"]] == [False, False, True]


def test_a_part_that_is_cut_off_says_where_it_was(tmp_path, monkeypatch):
    stuck = "import subprocess; subprocess.run(['sleep', '60'])"
    (tmp_path / "torch.py").write_text(stuck)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    part = gpu.run_parts({"machine": 5}, tiny=True, output=tmp_path / "report.json")
    assert str(tmp_path / "torch.py") in part["parts"]["machine"]["log"]
    assert part["parts"]["machine"]["running"] == ["sleep: 0 s of CPU"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_with_no_gpu_no_figure_is_written(tmp_path):
    result = volery("bench", "gpu", "--output", tmp_path / "report.json")
    assert (result.returncode, list(tmp_path.iterdir())) == (1, [])
    assert "no GPU" in result.stderr


def test_another_server_is_given_the_same_work_through_openais_api(tiny):
    engine = load(tiny[1])
    with LocalCluster(tiny[1]) as other:
        server = Server("other", f"{other.url}/v1")
        for name in ("chat", "shared", "rank"):
            work = WORKLOADS[name](Draws(256, name, scale=1 / 16))
            (run,) = server.modes(work).values()
            assert run() == on_engine.run(engine, work)
    with pytest.raises(SetupError, match=r"peer other, .*/v1/models"):
        Server("other", other.url)


@pytest.mark.slow
def test_compare_runs_every_contender_to_the_same_answers(tiny, tmp_path):
    flags = "--scale", 1 / 8, "--rounds", 1, "--seed", 0, "--plot", tmp_path / "plot.png", "--json"
    report = json.loads(
        volery("bench", "compare", tiny[1], *flags, "--only", "rank", "single").stdout
    )
    assert [row["agreement"] for row in report["workloads"]["rank"]["rows"]] == [1] * 4
    assert all(x["floor_seconds"] < x["rows"][0]["seconds"] for x in report["workloads"].values())
    assert (tmp_path / "plot.png").exists()


@pytest.mark.parametrize("name", LIBRARIES)
def test_a_library_in_its_own_python_is_given_the_same_work(name):
    if not (python := os.environ.get("VOLERY_TEST_PEERS_PYTHON")):
        pytest.skip("needs VOLERY_TEST_PEERS_PYTHON, a Python with OpenVINO GenAI and CTranslate2")
    engine = Engine.load(SMALL_MODEL, EngineOptions(kv_tokens=2048))
    with on_library.started(name, Path(python), find_model(SMALL_MODEL), int8=False) as library:
        # OpenVINO has no logits for `rank`, and its rounded KV may reorder beams.
        for kind in ["chat", "shared", *["rank", "beam"] * (name == "ctranslate2")]:
            work = WORKLOADS[kind](Draws(49152, kind, scale=1 / 16))
            expected = on_engine.run(engine, work)
            for run in library.modes(work).values():  # a rounded KV changes a few answers
                assert fmean(a == b for a, b in zip(run(), expected, strict=True)) > 0.8


def test_a_library_that_is_not_installed_is_named(tmp_path, capfd):
    stopped = pytest.raises(SetupError, match="peer ctranslate2 stopped")
    with stopped, on_library.started("ctranslate2", Path(sys.executable), tmp_path, int8=False):
        pass
    assert "No module named 'ctranslate2'" in capfd.readouterr().err


def test_quality_has_transformers_perplexity_and_ranks_the_settings(tmp_path):
    model = random_model(**FAMILIES["llama3"] | {"hidden_size": 64, "num_attention_heads": 2})
    (file := tmp_path / "text.txt").write_text(text := "The owl sat on the old oak tree. " * 2)
    flags = "--text", file, "--scale", 1 / 16, "--windows", 1, "--json"
    report = json.loads(volery("bench", "quality", save(model, tmp_path), *flags).stdout)
    window = [BOS, *text.encode()][:32]
    loss = -logits_of(model, window).log_softmax(1)[range(16, 31), window[17:]].mean()
    assert report["rows"][0]["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    ranked = sorted(report["rows"], key=lambda x: x["kl_divergence"])
    order = [x["setting"] for x in ranked if x["setting"] != "kv-int8"]
    assert order == ["exact", "kv-float16", "int8", "fp8", "int4"]
