"""Traces of conversations: their formats, and when the simulator and the replay send each turn."""

import asyncio
import itertools
import json
import statistics

import grpc
import pytest

from volery.bench.simulator.report import simulate
from volery.bench.simulator.worker import Hardware
from volery.bench.suites.replay.suite import Replay
from volery.bench.workloads.built_in import agent, long_turns
from volery.bench.workloads.formats.reader import read_trace
from volery.bench.workloads.traces import Row, Trace
from volery.client import AsyncClient
from volery.client.errors import VoleryError
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions

from support.processes import volery
from support.servers import LocalCluster

HARDWARE = Hardware(speeds=[1], kv_tokens=4096, block_size=16)


def read(folder, *objects):
    (file := folder / "t").write_text("\n".join(map(json.dumps, objects)))
    return read_trace(file)


def timing(trace):
    return [(row.conversation, row.seconds, row.after, row.pause) for row in trace.rows]


def line(length, ids, **more):
    return {"input_length": length, "output_length": 100, "hash_ids": ids, **more}


def call(t, ids=(1, 2), **more):
    return {"t": t, "type": "n", "in": 64 * len(ids) + 5, "out": 9, "hash_ids": ids, **more}


def weka(*requests, **more):
    return {"block_size": 64, "requests": requests, **more}


def test_a_sessions_turns_that_repeat_its_first_block_are_whole_prompts(tmp_path):
    trace = read(
        tmp_path,
        line(1024, [1, 2], session_id="a", timestamp=1000),
        line(512, [1], session_id=None, timestamp=3000),
        line(1536, [1, 2, 3], session_id="a", delay=2500, timestamp=None),
        line(1024, [1, 4], session_id=0, timestamp=500),
        line(1536, [1, 4, 5], session_id=0, timestamp=7500),
    )
    assert timing(trace) == [
        (2, 0, (), 0),
        (2, 0, (0,), 7),
        (0, 0.5, (), 0),
        (0, 0.5, (0,), 2.5),
        (None, 2.5, (), 0),
    ]
    assert [row.blocks for row in trace.rows] == [[0, 3], [0, 3, 4], [0, 1], [0, 1, 2], [0]]


@pytest.mark.parametrize("ids", [[3], None])
def test_other_turns_of_a_session_are_added_to_the_last_prompt_and_its_answer(tmp_path, ids):
    trace = read(
        tmp_path,
        line(1000, [1, 2], session_id="a"),
        line(1000, [1, 2], session_id="b"),
        *(line(500, ids, session_id=name, delay=10) for name in "aba"),
    )
    assert [row.input_length for row in trace.rows] == [1000, 1600, 2200, 1000, 1600]
    _, second, third, _, other = (row.blocks for row in trace.rows)
    assert (len(third), third[:3]) == (5, second[:3])
    assert set(second) & set(other) == {0}


def test_bailians_chats_follow_their_parents_and_may_branch(tmp_path):
    chats = [(12, 10, 4.5), (10, -1, 1), (11, 7, 2), (13, 10, 9), (14, 12, 10)]
    trace = read(
        tmp_path, *(line(32, [i, 0], chat_id=i, parent_chat_id=x, timestamp=t) for i, x, t in chats)
    )
    turns = [(0, 0, (), 0), (0, 0, (0,), 3.5), (0, 0, (0,), 8), (0, 0, (1,), 5.5)]
    assert timing(trace) == [*turns, (None, 1, (), 0)]
    assert (trace.block_size, {row.input_length for row in trace.rows}) == (16, {32})


@pytest.mark.parametrize(("scope", "shared"), [("local", 0), (None, 0), ("global", 2)])
def test_wekas_ids_belong_to_one_conversation_unless_they_are_global(tmp_path, scope, shared):
    conversation = weka(call(0), call(9, (1, 2, 3), think_time=2), hash_id_scope=scope)
    trace = read(tmp_path, conversation, conversation)
    assert timing(trace) == [(0, 0, (), 0), (0, 0, (0,), 2), (1, 1, (), 0), (1, 1, (0,), 2)]
    first, second, other, _ = (set(row.blocks) for row in trace.rows)
    assert (len(first), len(first & second), len(first & other)) == (3, 2, shared)

    (folder := tmp_path / "folder").mkdir()
    for name in "ab":
        (folder / f"{name}.json").write_text(json.dumps(conversation, indent=2))
    assert read_trace(folder) == trace


@pytest.mark.parametrize("origin", [0, 10])
def test_a_turn_waits_for_the_subagents_that_had_ended_before_it(tmp_path, origin):
    def subagent(*times):
        return {"type": "subagent", "t": 10, "requests": [call(origin + t) for t in times]}

    calls = call(0, api_time=4), subagent(0, 5), subagent(1, 50), call(18, think_time=14), call(70)
    assert [(row.after, row.pause) for row in read(tmp_path, weka(*calls)).rows] == [
        ((), 0),
        *[((0,), 6), ((1,), 5)],
        *[((0,), 7), ((3,), 49)],
        ((0, 2), 3),
        ((5, 4), 10),
    ]


OPENING = line(512, [1], session_id="a", timestamp=0)


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        (OPENING, OPENING | {"delay": -1}, ": delay must be at least 0"),
        (OPENING, OPENING | {"delay": "1s"}, ": delay must be a number of milliseconds"),
        (OPENING, OPENING | {"session_id": []}, ": session_id must be"),
        (OPENING, line(512, [1], session_id="b"), ": timestamp is missing"),
        (OPENING, line(512, [1], timestamp=1, parent_chat_id=-1), ": chat_id is missing"),
        (weka(call(0)), weka(call(0), call("1")), r", requests\[1\]: t must be a number"),
        (weka(call(0)), weka(call(0), block_size=16), ": block_size is 16, but 64"),
        (weka(call(0)), weka(7), ": requests must be a list of JSON objects"),
        (weka(call(0)), weka(hash_id_scope="x"), ": hash_id_scope must be"),
    ],
)
def test_a_malformed_conversation_is_reported_with_its_line(tmp_path, good, bad, message):
    with pytest.raises(SetupError, match=f"t, line 2{message}"):
        read(tmp_path, good, bad)


def conversations(count, turns=3, pause=5, blocks=8):
    rows = [
        Row(i, 16 * (blocks + n), 4, [*range(1000 * i, 1000 * i + blocks + n)], conversation=i)
        for i in range(count)
        for n in range(turns)
    ]
    rows = [
        row._replace(after=(i % turns - 1,), pause=pause) if i % turns else row
        for i, row in enumerate(rows)
    ]
    return Trace(rows, 16)


def by_conversation(outcomes):
    names = sorted({x.row.conversation for x in outcomes})
    return [[x for x in outcomes if x.row.conversation == name] for name in names]


def pauses(turns):
    return [b.arrived - a.ended for a, b in itertools.pairwise(turns)]


def test_the_load_moves_the_starts_of_conversations_and_leaves_their_pauses():
    slow, fast = (
        by_conversation(simulate(conversations(4), HARDWARE, RouterOptions(), load=load)[1])
        for load in (0.1, 1)
    )
    assert slow[-1][0].arrived == pytest.approx(10 * fast[-1][0].arrived) != 0
    assert [pauses(turns) for turns in slow + fast] == [pytest.approx([5, 5])] * 8


def test_a_conversation_keeps_its_place_through_its_pauses():
    _, outcomes = simulate(conversations(6), HARDWARE, RouterOptions(), concurrency=2)
    starts, ends = zip(
        *((x[0].arrived, x[-1].ended) for x in by_conversation(outcomes)), strict=True
    )
    assert [*starts] == [0, 0, *sorted(ends)[:4]]


def test_a_turn_is_sent_after_the_last_of_those_that_it_awaits():
    shape = [((), 1), ((0,), 200), ((0,), 2), ((1, 2), 3)]
    rows = [Row(0, 16, n, [n], conversation=0, after=after, pause=1) for after, n in shape]
    _, (_, slow, fast, join) = simulate(Trace(rows, 16), HARDWARE, RouterOptions())
    assert slow.arrived == fast.arrived
    assert fast.ended < slow.ended == pytest.approx(join.arrived - 1)


def test_a_conversation_goes_on_after_a_refusal():
    trace = conversations(60, blocks=100)
    trace.rows[0] = trace.rows[0]._replace(output_length=5000)
    options = RouterOptions(max_queue=1, round_size=1)
    report, outcomes = simulate(trace, HARDWARE, options, concurrency=50)
    assert len(outcomes) == 180
    assert report["refused"] > 10
    assert any(x[-1].worker and not x[0].worker for x in by_conversation(outcomes)[1:])


def test_the_pooled_cache_takes_the_turns_in_the_order_in_which_they_came():
    """It holds two of the eight conversations."""
    one_by_one, together = (
        simulate(conversations(8, blocks=100), HARDWARE, RouterOptions(), concurrency=n)[0]
        for n in (1, 8)
    )
    assert one_by_one["pooled_hit_rate"] == pytest.approx(201 / 303)
    assert together["pooled_hit_rate"] < 0.2


def test_a_turn_that_is_left_out_hands_on_what_it_followed():
    trace = conversations(1, turns=5).only(lambda row: len(row.blocks) not in (8, 10))
    assert [row.after for row in trace.rows] == [(), (0,), (1,)]


def test_the_agent_workload_has_the_shape_of_coding_agents():
    rows = agent().rows
    assert rows == agent().rows != agent(1).rows
    assert statistics.fmean(row.input_length for row in rows) == pytest.approx(83_000, rel=0.03)
    assert 200 < statistics.fmean(row.output_length for row in rows) < 500
    assert statistics.median(row.pause for row in rows) < 10 < 120 < max(row.pause for row in rows)
    assert len({tuple(row.blocks[:20]) for row in rows}) == 1
    for _, group in itertools.groupby(rows, lambda row: row.conversation):
        turns = [*group]
        assert 30 <= len(turns) <= 40
        ends = turns[0].input_length, turns[-1].input_length
        assert ends == pytest.approx((15_000, 150_000), rel=0.06)
        for a, b in itertools.pairwise(turns):
            assert b.blocks[: len(a.blocks)] == a.blocks
            assert b.input_length >= a.input_length + a.output_length


def test_long_turns_get_hits_only_from_a_cache_that_holds_their_working_set():
    trace = long_turns()
    assert trace.working_set // 4 >= 2 * trace.longest
    small, large = (
        simulate(trace, hardware, RouterOptions(), concurrency=2)[0]["hit_rate"]
        for share in (0.25, 1.01)
        for hardware in [
            Hardware(speeds=[1], kv_tokens=int(share * trace.working_set), block_size=16)
        ]
    )
    assert small < 0.02 < 0.85 < large


def test_the_rate_that_simulate_reports_gives_the_same_run(tmp_path):
    flags = "--workload", "agent", "--requests", 50, "--max-pause", 2, "--plot", tmp_path / "p.png"
    first = json.loads(volery("simulate", *flags, "--json").stdout)
    again = json.loads(volery("simulate", *flags, "--json", "--rate", first["rate"]).stdout)
    assert (first["requests"], first["conversations"]) == (50, 2)
    assert again["seconds"] == pytest.approx(first["seconds"])


class RefusingSecondTurns(AsyncClient):
    def stream(self, prompt, **options):
        if len(prompt) == 16 * 9:
            raise VoleryError(grpc.StatusCode.RESOURCE_EXHAUSTED, "the queue is full")
        return super().stream(prompt, **options)


def test_a_replay_keeps_the_pauses_and_goes_on_after_a_refusal(tiny):
    async def replay(address):
        async with RefusingSecondTurns(address) as client:
            return await Replay([client], conversations(2, pause=0.3), 1).run()

    with LocalCluster(tiny[1], workers=1, kv_tokens=4096) as cluster:
        report = asyncio.run(replay(cluster.address))
        flags = "--workload", "agent", "--requests", 10, "--block-tokens", 1, "--pause-scale", 0
        result = volery("bench", "replay", *flags, "--address", cluster.address, "--json")
    assert (report["requests"], report["refused"]) == (4, 2)
    assert report["seconds"] > 4 * 0.3
    assert report["hit_rate"] == pytest.approx(8 / 18)
    (live,) = json.loads(result.stdout)["runs"]
    assert live["requests"] == 10
    assert live["simulated"]["seconds"] < 5
    assert live["hit_rate"] == pytest.approx(live["simulated"]["hit_rate"], abs=0.05)
