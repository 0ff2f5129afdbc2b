"""Traces, the simulator and the replay. The simulator is seeded, so its figures can be asserted."""

import json
import random

import pytest

from volery.bench.simulator.report import simulate
from volery.bench.simulator.step_costs import StepCosts
from volery.bench.simulator.worker import Hardware
from volery.bench.suites.placement import suite as placement
from volery.bench.suites.replay import suite as replay
from volery.bench.workloads.built_in import few_shot
from volery.bench.workloads.formats.reader import read_trace
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions

from support.pipelines import data_file
from support.processes import volery
from support.servers import LocalCluster

ROW = {"timestamp": 2000, "input_length": 600, "output_length": 3, "hash_ids": [7, 8]}


def write(file, rows, **how):
    file.write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in rows), **how)
    return file


def test_a_trace_reads_the_same_however_it_was_saved(tmp_path):
    rows = [ROW, ROW | {"timestamp": 500, "input_length": 1024, "hash_ids": [7, 9]}]
    expected = Trace([Row(0, 1024, 3, [0, 2]), Row(1.5, 600, 3, [0, 1])], 512)
    loose = [
        "",
        ROW | {"input_length": 600.0, "hash_ids": [7.0, 8], "model": "x"},
        " ",
        "\ufeff" + json.dumps(rows[1]),
        "",
    ]
    named = [row | {"hash_ids": [f"b{x}" for x in row["hash_ids"]]} for row in rows]
    for lines, how in [
        (rows, {}),
        (loose, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        (named, {"encoding": "utf-16"}),
    ]:
        assert read_trace(write(tmp_path / "t", lines, **how)) == expected


def test_the_block_size_is_found_and_an_unlisted_last_block_is_shared_with_nobody(tmp_path):
    rows = [ROW | {"input_length": 100, "hash_ids": [*range(6)]}] * 2
    trace = read_trace(write(tmp_path / "t", rows))
    assert (trace.block_size, [row.blocks[-2:] for row in trace.rows]) == (16, [[5, 6], [5, 7]])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"timestamp": 1, "inp', "not a JSON object"),
        ("[1]", "not a JSON object"),
        ({"timestamp": 1}, "input_length is missing"),
        *[
            (ROW | {"timestamp": x}, "timestamp must be")
            for x in ("1", None, float("nan"), 10**400)
        ],
        *[
            (ROW | {"input_length": x}, "input_length must be")
            for x in (0, 1.5, True, float("inf"))
        ],
        (ROW | {"output_length": -1}, "output_length must be"),
        *[(ROW | {"hash_ids": x}, "hash_ids must be") for x in ("7", [[7], 8], [None, 8])],
        (ROW | {"hash_ids": [1, 2, 3]}, "3 hash_ids do not cover an input_length of 600 .* 512"),
    ],
)
def test_a_malformed_row_is_reported_with_its_line(tmp_path, bad, message):
    with pytest.raises(SetupError, match=f"t, line 3: {message}"):
        read_trace(write(tmp_path / "t", [ROW, "", bad, ROW]))


def run(trace, placement="prefix", speeds=(1,), load=0.7, **hardware):
    hardware = Hardware(**{"speeds": speeds, "kv_tokens": 4096, "block_size": 16} | hardware)
    return simulate(trace, hardware, RouterOptions(placement=placement), load=load)


def unshared(count, output_length=1):
    draws = random.Random(0)
    times = [0, *sorted(draws.random() for _ in range(count - 1))]
    return Trace([Row(t, 512, output_length, [i]) for i, t in enumerate(times)], 512)


def test_waiting_times_are_those_of_queueing_theory():
    """One server, random arrivals and a fixed service time: at half load the wait is half of it."""
    costs = StepCosts(step_ms=100, token_us=1e-9, pair_ns=0, kv_ns=0)
    report, _ = run(
        unshared(4000), load=0.5, step_tokens=512, kv_tokens=512 * 64, block_size=512, costs=costs
    )
    assert report["requests_per_s"] == pytest.approx(5, rel=0.01)
    assert report["ttft_mean_s"] == pytest.approx(0.15, rel=0.05)


def test_a_load_of_one_is_what_the_cluster_can_do_with_no_hits():
    trace = unshared(300, output_length=40)
    paced, flooded = (run(trace, load=load)[0]["requests_per_s"] for load in (0.5, 100))
    assert flooded == pytest.approx(2 * paced, rel=0.15)


def test_a_slower_worker_gets_a_smaller_share():
    report, _ = run(unshared(600, 4), speeds=(1, 1 / 3), step_tokens=512, load=0.95)
    fast, slow = (worker["requests"] for worker in report["by_worker"])
    assert 2.3 < fast / slow < 4


def test_the_synthetic_mooncake_trace_gets_nearly_the_hits_of_one_pooled_cache():
    trace = read_trace(data_file("mooncake/synthetic_trace.jsonl"))
    report, _ = run(trace, speeds=[1] * 8, kv_tokens=614_400, block_size=512)
    assert report["pooled_hit_rate"] == pytest.approx(0.42, abs=0.02)
    assert report["hit_rate"] >= 0.9 * report["pooled_hit_rate"]
    assert report["load_max_over_mean"] <= 1.15


def test_eight_routers_with_stale_views_keep_the_hits_and_the_balance():
    trace = read_trace(data_file("mooncake/synthetic_trace.jsonl"))
    hardware = Hardware(speeds=[1] * 8, kv_tokens=614_400, block_size=512)
    report, _ = simulate(trace, hardware, RouterOptions(), routers=8, stale_s=0.1)
    assert report["hit_rate"] >= 0.95 * report["pooled_hit_rate"]
    assert report["load_max_over_mean"] <= 1.1


def test_routers_that_hear_nothing_of_each_other_miss_each_others_prefixes():
    hardware = Hardware(speeds=[1] * 8, kv_tokens=6144, block_size=16)
    fresh, deaf = (
        simulate(few_shot(), hardware, RouterOptions(), routers=8, stale_s=x, concurrency=4)[0]
        for x in (0, 1e5)
    )
    assert deaf["hit_rate"] < fresh["hit_rate"] - 0.05


@pytest.fixture
def trace_file(tmp_path):
    rows = [
        {"timestamp": 100 * i, "input_length": 1056, "output_length": 64, "hash_ids": row.blocks}
        for i, row in enumerate(few_shot().rows)
    ]
    return write(
        tmp_path / "trace.jsonl",
        [*rows, ROW | {"input_length": 32_000, "hash_ids": [*range(1000)]}],
    )


def test_the_simulate_command(trace_file, tmp_path):
    flags = "--trace", trace_file, "--workers", 4, "--kv-tokens", 6144, "--plot", tmp_path / "p.png"
    first, again, other = (
        volery("simulate", *flags, "--policy", policy, "--json")
        for policy in ("prefix", "prefix", "round-robin")
    )
    assert first.stdout == again.stdout
    assert "129 of 129" in first.stderr
    report = json.loads(first.stdout)
    assert (report["requests"], report["refused"], report["block_size"]) == (128, 1, 32)
    assert report["pooled_hit_rate"] == pytest.approx(112 * 1024 / (128 * 1056))
    assert report["hit_rate"] > 2 * json.loads(other.stdout)["hit_rate"]
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert "pooled cache" in volery("simulate", *flags, "--block-size", 16, "--rate", 5).stdout
    assert "fits a pool of 64" in volery("simulate", *flags, "--kv-tokens", 64).stderr


def test_a_replay_gets_the_hits_that_the_simulator_predicts(tiny, trace_file):
    with LocalCluster(tiny[1], workers=2, kv_tokens=1400) as cluster:
        flags = "--trace", trace_file, "--block-tokens", 4, "--address", cluster.address
        result = volery("bench", "replay", *flags, "--json")
    assert result.returncode == 0, result.stderr
    (live,) = (report := json.loads(result.stdout))["runs"]
    assert (live["requests"], live["refused"]) == (128, 1)
    assert live["hit_rate"] > 0.6
    assert live["hit_rate"] == pytest.approx(live["simulated"]["hit_rate"], abs=0.15)
    assert replay.as_table(report).row_count == 1


def test_the_placement_benchmark_runs():
    assert placement.as_table(placement.run_benchmark(scale=0.02)).row_count == 3
