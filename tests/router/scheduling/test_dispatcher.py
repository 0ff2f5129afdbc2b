"""Placement and rounds, with no sockets and no model."""

from array import array
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.protos.wire.block_hash import block_hash, reusable_hashes, root_hash
from volery.protos.wire.frames import CacheChanges, Load
from volery.router.scheduling.index import PrefixIndex, WorkerIndex
from volery.router.scheduling.placement import LowestCost
from volery.router.scheduling.prefix_tree import depth_first, prefix_tree
from volery.router.scheduling.ticket import Stage

from support.dispatchers import BLOCK, STEP, Dispatching, hashes_of

A, B, C = ([letter] * 400 for letter in (1, 2, 3))
words = st.builds(lambda run, end: "a" * run + end, st.integers(0, 12), st.text("ab", max_size=3))


def prompt(word):
    return [ord(letter) for letter in word for _ in range(BLOCK)]


def shared_letters(a, b):
    return max(n for n in range(len(a) + 1) if b.startswith(a[:n]))


def shares(tickets):
    return Counter(ticket.assignment.worker_id for ticket in tickets)


@pytest.mark.parametrize("length", [1, 4, 5, 8, 9])
def test_the_router_names_blocks_as_the_workers_do(length):
    ids, expected = list(range(length)), [root_hash(b"n")]
    for at in range(0, length - 4, 4):
        expected.append(block_hash(expected[-1], ids[at : at + 4]))
    assert (
        reusable_hashes(b"n", ids, 4) == reusable_hashes(b"n", array("i", ids), 4) == expected[1:]
    )


def test_after_a_gap_the_index_asks_once_and_trusts_nothing_until_the_snapshot():
    def changes(serial, stored, evicted=(), whole=False):
        return CacheChanges(serial, *(array("Q", x).tobytes() for x in (stored, evicted)), whole)

    index = WorkerIndex(PrefixIndex())
    assert index.apply(changes(7, [1, 2], whole=True))
    assert index.apply(changes(8, [3], [2]))
    assert set(index.held) == {1, 3}
    assert [index.apply(changes(serial, [serial])) for serial in (10, 11)] == [False, True]
    assert not index.held
    assert index.apply(changes(11, [1, 10, 11], whole=True))
    assert index.apply(changes(12, [], [11]))
    assert set(index.held) == {1, 10}


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("++-=x"), words), max_size=40), words)
def test_matches_are_the_longest_prefix_that_a_worker_holds_or_expects(history, probe):
    """A worker expects a word (+), drops its oldest (-), holds one (=) or is replaced (x)."""
    index = PrefixIndex()
    parts, held, expected = [WorkerIndex(index) for _ in range(3)], [""] * 3, [[], [], []]

    def chain(word):
        return hashes_of([*prompt(word), 0])

    for i, event, word in history:
        if event == "+":
            expected[i].append(word)
            index.expected.add(parts[i].slot, chain(word))
        elif event == "=":
            held[i] = word
            parts[i].apply(CacheChanges(0, array("Q", chain(word)).tobytes(), whole=True))
        elif expected[i]:
            index.expected.remove(parts[i].slot, chain(expected[i].pop(0)))
        elif event == "x":
            parts[i].close()
            parts[i], held[i] = WorkerIndex(index), ""
        depths = [
            max(shared_letters(probe, x) for x in [a, *b])
            for a, b in zip(held, expected, strict=True)
        ]
        assert [part.match(chain(probe)) for part in parts] == depths
        found = [(n, slot) for n, slots in index.held(chain(probe)) for slot in slots]
        holding = [
            (shared_letters(probe, x), part.slot) for x, part in zip(held, parts, strict=True)
        ]
        assert found == sorted((x for x in holding if x[0]), reverse=True)


workers = st.tuples(st.lists(words, max_size=3), st.integers(0, 200), st.sampled_from([1, 2, 5]))


@given(st.lists(workers, min_size=1, max_size=6), words, st.integers(1, 5))
def test_the_chosen_worker_has_the_lowest_cost(fleet, word, own):
    workers, costs, length = Dispatching(0), [], BLOCK * len(word) + own
    for held, work, speed in fleet:
        workers.join(speed=speed, holds=map(prompt, held)).open_tokens = work
        shared = max(shared_letters(word, x) for x in [*held, ""])
        missed, slowness = length - BLOCK * shared, max(x for *_, x in fleet) / speed
        costs.append((work + missed) * slowness + LowestCost.MISS_WEIGHT * missed)
    assert costs[
        workers.all.index(workers.worker_of(workers.submit(prompt(word), own)))
    ] == pytest.approx(min(costs))


@given(st.lists(words, max_size=12))
def test_depth_first_order_keeps_every_prefix_together_and_else_goes_by_arrival(round_):
    order = depth_first(prefix_tree([hashes_of([*prompt(word), 0]) for word in round_])[0])

    def first_arrivals(number):
        word = round_[number]
        prefixes = (word[:n] for n in range(len(word) + 1))
        return [min(i for i, x in enumerate(round_) if x.startswith(p)) for p in prefixes], number

    def key(number):
        path, own = first_arrivals(number)
        return [*path, own]

    assert order == sorted(range(len(round_)), key=key)


def test_a_cold_burst_lands_together():
    workers = Dispatching(3)
    tickets = [workers.submit(prefix) for _ in range(10) for prefix in (A, B, C)]
    assert [len(shares(tickets[i::3])) for i in range(3)] == [1, 1, 1]
    assert len(shares(tickets)) == 3


def test_a_hot_prefix_spreads():
    workers = Dispatching(4)
    workers.hold(workers.all[2], A)
    tickets = [workers.submit(A, max_tokens=200) for _ in range(400)]
    assert shares(tickets[:8]) == {"w2": 8}
    assert sorted(shares(tickets).values()) == pytest.approx([100] * 4, abs=5)


def test_a_new_worker_gets_work_even_if_the_others_are_never_busy():
    workers = Dispatching(0)
    workers.join(holds=[A[:40]])
    for _ in range(100):
        workers.finish(workers.submit(A[:40], max_tokens=200))
    new = workers.join()
    tickets = [workers.submit(A[:40], max_tokens=200)]
    while workers.worker_of(tickets[-1]) is not new:
        workers.finish(tickets[-1])
        tickets.append(workers.submit(A[:40], max_tokens=200))
        assert len(tickets) < 50


def test_shares_follow_speed_and_an_unmeasured_worker_counts_as_the_fastest():
    workers = Dispatching(0)
    for speed in (1000, 3000, 0):
        workers.join(speed=speed)
    counts = shares([workers.submit(own=50) for _ in range(700)])
    assert [counts[view.id] for view in workers.all] == pytest.approx([100, 300, 300], abs=10)


def test_the_other_policies():
    workers = Dispatching(3, placement="round-robin")
    assert [workers.submit(A).assignment.worker_id for _ in range(4)] == ["w0", "w1", "w2", "w0"]
    workers = Dispatching(3, placement="least-loaded")
    first, *_ = [workers.submit(A, choices=n) for n in (5, 1, 1)]
    assert first.assignment.worker_id not in shares([workers.submit(A) for _ in range(8)])


def test_a_quiet_cluster_sends_at_once_and_a_backlog_goes_out_in_rounds_by_prefix():
    workers = Dispatching(1, round_size=6)
    first = workers.block()
    tickets = [workers.submit(prefix) for _ in range(4) for prefix in (A, B)]
    assert workers.sent == [first]
    workers.dispatcher.report(
        workers.worker_of(first), Load(prefilled_tokens=STEP)
    )  # under two steps are left
    assert workers.sent[1:] == [*tickets[0::2], *tickets[1:4:2]]
    assert workers.finish(*workers.sent) == tickets[5::2]


def test_short_prompts_wait_in_the_router_while_the_worker_starts_none():
    workers = Dispatching(1)
    tickets = [workers.submit() for _ in range(40)]
    assert workers.sent == tickets[:32]


def test_pipelines_do_not_wait_behind_generation_and_one_is_ready_behind_the_running_one():
    workers = Dispatching(1)
    workers.block()
    runs = [workers.block(pipeline="p") for _ in range(3)]
    assert [run.stage for run in runs] == [Stage.SENT, Stage.SENT, Stage.QUEUED]
    assert workers.finish(*runs[:2]) == runs[2:]


def test_an_idle_worker_takes_over_what_is_cheaper_there_and_leaves_the_rest():
    workers = Dispatching(0)
    busy = workers.join(holds=[A])
    workers.block()
    tickets = [workers.submit(*shape) for _ in range(10) for shape in ((A,), ((), 100))]
    warm, cold = tickets[::2], tickets[1::2]
    new = workers.join()
    moved = [ticket for ticket in tickets if workers.worker_of(ticket) is new]
    assert (moved, workers.sent[1:]) == (cold[-len(moved) :], moved)
    assert 4 <= len(moved) <= 8
    assert {workers.worker_of(ticket) for ticket in warm} == {busy}


def test_a_lost_workers_queue_is_placed_anew_or_refused():
    workers = Dispatching(0)
    roomy = workers.join()
    workers.block()
    small, large = workers.submit(own=5), workers.submit(own=500)
    tight = workers.join(kv_tokens=100)
    workers.dispatcher.leave(roomy)
    assert (workers.worker_of(small), small.stage, workers.refused) == (tight, Stage.SENT, [large])


events = st.lists(st.one_of(words, words, st.integers(0, 50), st.floats(0, 1)), max_size=80)


@given(events, st.sampled_from(["prefix", "round-robin", "least-loaded"]), st.randoms())
def test_each_ticket_is_sent_at_most_once_and_the_accounts_return_to_zero(
    history, placement, draws
):
    """A word arrives, an integer starts or ends a ticket, and a float replaces a worker."""
    workers, tickets = Dispatching(2, placement=placement, round_size=3), []
    for event in history:
        if isinstance(event, str):
            tickets.append(workers.submit(prompt(event) * 20, background=draws.random() > 0.5))
        elif isinstance(event, float):
            workers.dispatcher.leave(workers.dispatcher.workers[round(event)])
            workers.join()
        elif tickets and (ticket := tickets[event % len(tickets)]).stage is Stage.SENT:
            workers.dispatcher.start(ticket)
            workers.dispatcher.report(workers.worker_of(ticket), Load())
        elif tickets:
            workers.finish(ticket)
    waiting = {ticket for ticket in tickets if ticket.stage is Stage.QUEUED}
    while sent := [ticket for ticket in workers.sent if ticket.stage is not Stage.ENDED]:
        workers.finish(*sent)
    assert waiting <= set(workers.sent)
    assert len(workers.sent) == len(set(workers.sent))
    for view in workers.all:
        assert view.num_in_flight == view.open_tokens == view.background_tokens == 0
        assert not view.num_queued
    assert not workers.dispatcher.index.expected
