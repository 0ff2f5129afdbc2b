"""The auction in the seeded simulator, whose figures can be asserted, and its benchmark."""

import json

import pytest

from volery.bench.suites.auction import suite as auction
from volery.bench.suites.auction.budgets import pace_budgets
from volery.bench.suites.auction.welfare import BLIND, CONTENDERS, SORTED

from support.processes import volery

SHAPE = auction.SIMULATED._replace(waves=2)


@pytest.mark.parametrize(
    ("cache", "other", "least"),
    [
        ("tight", BLIND, 1.12),
        ("resident", SORTED, 0.95),
        ("recurring", BLIND, 1.12),
        ("scattered", BLIND, 1.12),
    ],
)
def test_bids_add_welfare_and_keep_the_cache(cache, other, least):
    runs = {name: auction.contend(name, SHAPE, cache) for name in {"auction", BLIND, other}}
    ours, blind = runs["auction"], runs[BLIND]
    assert ours["welfare_per_value"] >= least * runs[other]["welfare_per_value"]
    assert ours["hit_rate"] > 0.89  # 0.91 if each group of a wave computes its prefix once
    assert ours["hit_rate"] == pytest.approx(blind["hit_rate"], abs=0.01)
    for figure in ("requests_per_s", "ttft_mean_s"):
        assert ours[figure] == pytest.approx(blind[figure], rel=0.05)


@pytest.mark.parametrize("seed", [0, 1])
def test_an_autobidder_spends_its_budget_evenly_and_no_more(seed):
    *bound, unbound = pace_budgets(10_000, seed)
    assert all(0.9 <= x["spent"] <= 1 and 0.4 <= x["first_half"] <= 0.6 for x in bound)
    assert 0 < unbound["spent"] < 0.1


def test_the_benchmark_runs_and_the_live_order_follows_the_bids(tiny, tmp_path):
    flags = "--only", "live", "budgets", "pricing", "--scale", 0.05, "--plot", tmp_path / "p.png"
    result = volery("bench", "auction", tiny[1], *flags, "--json")
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    welfare = {x["contender"]: x["welfare_per_value"] for x in report["live"]["resident"]}
    assert welfare["auction"] > welfare["auction, not lifted"] > welfare[BLIND]
    assert auction.as_table(report).row_count == 2 * len(CONTENDERS)
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
