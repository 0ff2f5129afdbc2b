"""Tiers in the seeded simulator, and the benchmarks of speculation and of a restart."""

import json
from dataclasses import replace

import pytest

from volery.bench.simulator.report import as_table, simulate
from volery.bench.simulator.step_costs import CopyCosts
from volery.bench.simulator.worker import Hardware
from volery.bench.suites.gpu import agents
from volery.bench.suites.speculation import suite as speculation
from volery.bench.workloads import chats
from volery.bench.workloads.built_in import agent
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions
from volery.workers.models.loader import load_model

from support.engines import options
from support.pipelines import data_file
from support.processes import volery


def test_a_host_tier_gets_the_pooled_hits_of_agents_that_outgrow_the_pools():
    rows = [x._replace(output_length=x.output_length // 32 + 1) for x in agent().rows]
    trace = Trace([x for x in rows if x.conversation < 8], 512)
    hardware = Hardware(speeds=[1, 1], kv_tokens=200_000, block_size=512)
    plain, tiered = (
        simulate(trace, x, RouterOptions(), concurrency=8)[0]
        for x in (hardware, replace(hardware, host_kv_tokens=800_000))
    )
    assert tiered["hit_rate"] >= 0.98 * tiered["pooled_hit_rate"] > 0.9
    assert plain["hit_rate"] < tiered["hit_rate"] - 0.03
    assert as_table(tiered).row_count == as_table(plain).row_count + 1


@pytest.mark.parametrize(
    ("tier", "gb_s"), [("host_kv_tokens", 25), ("disk_kv_tokens", 1 / (1 / 25 + 1 / 5))]
)
def test_a_load_takes_its_bytes_over_the_links_rates(tier, gb_s):
    rows = [Row(t, 100_001, 1, [*range(200 * (t % 2), 200 * (t % 2) + 196)]) for t in range(3)]
    hardware = Hardware(speeds=[1], kv_tokens=102_400, block_size=512, **{tier: 10**6})
    _, (*_, again) = simulate(Trace(rows, 512), hardware, RouterOptions(), load=0.1)
    assert again.cached_tokens == 195 * 512
    assert again.ttft == pytest.approx(99_840 * 131_072 / 1e9 / gb_s, rel=0.08)


def test_a_fetch_crosses_the_network_and_then_pcie():
    trace = Trace([Row(t, 100_001, 1, [*range(196)]) for t in range(2)], 512)
    hardware = Hardware(speeds=[1, 1], kv_tokens=102_400, block_size=512, host_kv_tokens=10**6)
    report, (_, moved) = simulate(trace, hardware, RouterOptions(placement="round-robin"), load=0.1)
    assert report["loaded_tokens"] == {"host": 0, "disk": 0, "peer": 99_840}
    assert moved.ttft == pytest.approx(99_840 * 131_072 / 1e9 * (1 / 10 + 1 / 25), rel=0.05)


def test_a_disk_that_is_slower_than_computing_is_passed_over_once_it_is_measured():
    rows = [Row(t, 100_001, 1, [*range(200 * (t % 2), 200 * (t % 2) + 196)]) for t in range(4)]
    hardware = Hardware(speeds=[1], kv_tokens=102_400, block_size=512, disk_kv_tokens=10**6)
    hardware = replace(hardware, copy_costs=CopyCosts(disk_gb_s=2))
    _, outcomes = simulate(Trace(rows, 512), hardware, RouterOptions(), load=0.2)
    assert [x.cached_tokens > 50_000 for x in outcomes] == [False, False, True, False]


def test_the_speculation_benchmark_compares_equal_answers(tiny):
    bench = speculation.Speculation(load_model(str(tiny[1]), options()), "suffix", scale=0.05)
    rows = [bench.answer("short", ["abcabc", "xyz"], 0.5), *bench.compare(rounds=1)]
    assert [row["agreement"] for row in rows] == [1] * 7
    assert speculation.as_table({"rows": rows}).row_count == 7
    assert all("def " in x for x in chats.edits())
    assert all(len(x) > 500 for x in chats.quotes())


def test_mt_bench_is_read_with_its_categories_in_turn(tmp_path):
    (file := tmp_path / "q").write_text('{"category": "a", "turns": []}')
    with pytest.raises(SetupError, match="q, line 1: not JSON with a category and turns"):
        chats.mt_bench(file)
    rows = map(json.loads, data_file("mt_bench/question.jsonl").read_text().splitlines())
    firsts = [row["turns"][0] for row in rows]
    assert chats.mt_bench(data_file("mt_bench/question.jsonl"))[:9] == [*firsts[::10], firsts[1]]


def test_the_gpu_scripts_part_for_tiers_finds_its_prompt_again():
    report = agents.tiers(tiny=True)
    assert all(part["same_token"] for part in report.values())
    assert report["host"]["cached_tokens"] == 368 > report["none"]["cached_tokens"]


@pytest.mark.slow
def test_a_restarted_cluster_finds_its_prompts_on_disk(tiny):
    result = volery("bench", "restart", tiny[1], "--tokens", 200, "--rounds", 2, "--json")
    report = json.loads(result.stdout)
    assert (report["cached_tokens"], report["same_tokens"]) == ([192, 192], True)
