"""Who is in a round: groups stay together, within bounds on fairness and on waiting."""

import random
from collections import Counter
from itertools import count

import pytest

from volery.router.scheduling.ticket import Assignment, Demand, Ticket
from volery.router.scheduling.worker_queue import WorkerQueue

from support.dispatchers import BLOCK, Dispatching, hashes_of

SIZE = 32


class Backlog:
    def __init__(self):
        self.queue, self._arrivals = WorkerQueue(), count()

    def add(self, tenant="", group=None, system=0, own=1):
        """Lengths are in blocks. With no group, it shares nothing."""
        arrival = next(self._arrivals)
        unique = 1000 + arrival
        blocks = [0] * system + [unique if group is None else group] * 12 + [unique] * own
        prompt = [token for token in blocks for _ in range(BLOCK)] + [0]
        demand = Demand(len(prompt), hashes=hashes_of(prompt), tenant=tenant)
        self.queue.add(ticket := Ticket(demand, assignment=Assignment(arrival=arrival)))
        return ticket

    def close(self, size=SIZE, fair=True):
        return self.queue.close_round(size, fair)

    def drain(self, size=SIZE, fair=True):
        return list(iter(lambda: self.close(size, fair), []))


def assert_whole(groups, rounds):
    number = {ticket: i for i, members in enumerate(rounds) for ticket in members}
    assert all(len({number[ticket] for ticket in group}) == 1 for group in groups)


@pytest.mark.parametrize("tenants", [[""], "abcdefgh"])
def test_groups_that_arrive_mixed_each_go_in_one_round(tenants):
    backlog, draws, groups = Backlog(), random.Random(0), [[] for _ in range(12)]
    for _ in range(7):
        for i, group in enumerate(groups):
            group.append(backlog.add(draws.choice(tenants), i, own=draws.randrange(12)))
    assert_whole(groups, rounds := backlog.drain())
    assert list(map(len, rounds)) == [28, 28, 28]


def test_groups_under_one_long_system_prompt_stay_together():
    backlog, groups = Backlog(), [[] for _ in range(8)]
    for _ in range(8):
        for i, group in enumerate(groups):
            group.append(backlog.add(group=i, system=10))
    assert_whole(groups, backlog.drain())


def test_first_come_first_served_ignores_prefixes_and_owners():
    backlog, draws = Backlog(), random.Random(0)
    tickets = [backlog.add(draws.choice("aaab"), draws.randrange(9)) for _ in range(3 * SIZE)]
    assert backlog.drain(fair=False) == [tickets[i : i + SIZE] for i in (0, SIZE, 2 * SIZE)]


def test_bids_do_not_change_who_is_in_which_round():
    def round_numbers(bids):
        workers, draws = Dispatching(1, round_size=16), random.Random(0)
        sent = [workers.block()]
        tickets = [
            workers.submit([draws.randrange(9)] * 40, tenant=draws.choice("abc"), bid=bid)
            for bid in bids
        ]
        while sent:
            sent = workers.finish(*sent)
        return [ticket.round.number for ticket in tickets]

    without_bids = round_numbers([0] * 100)
    assert len(set(without_bids)) > 6
    for seed in range(5):
        assert round_numbers(random.Random(seed).choices(range(9), k=100)) == without_bids


def test_a_hot_prefix_puts_its_owner_at_most_a_quarter_of_a_round_ahead():
    backlog, places = Backlog(), Counter()
    for _ in range(10 * SIZE):
        backlog.add("hot", 1)
        backlog.add("cold")
    for _ in range(10):
        places.update(ticket.demand.tenant for ticket in backlog.close())
        assert 0 <= places["hot"] - places["cold"] <= SIZE / 4 + 1


def test_an_owner_that_empties_its_line_still_owes_its_early_places():
    backlog, places = Backlog(), Counter()
    for _ in range(10 * SIZE):
        for tenant in "abcdefg":
            backlog.add(tenant)
    for _ in range(20):
        for _ in range(8 - sum(x.demand.tenant == "hot" for x in backlog.queue.newest_first())):
            backlog.add("hot", 1)
        places.update(ticket.demand.tenant for ticket in backlog.close())
    assert places["hot"] <= places["a"] + SIZE / 4 + 1


def test_an_endless_hot_prefix_passes_a_request_of_its_owner_a_bounded_number_of_times():
    backlog, passed = Backlog(), 0
    cold = [backlog.add("a") for _ in range(SIZE)]
    for _ in range(100):
        for _ in range(SIZE):
            backlog.add("a", 1)
            backlog.add("b", 1)
        if cold[-1] in (members := backlog.close()):
            break
        passed += sum(x.demand.tenant == "a" and x not in cold for x in members)
    assert cold[-1] in members
    assert 0 < passed < 4 * SIZE


def test_endless_new_owners_of_a_hot_prefix_delay_the_others_by_two_rounds_at_most():
    backlog, names, ahead, places = Backlog(), map(str, count()), 20, 0
    for group in range(ahead):
        backlog.add(next(names), group)
    cold = backlog.add("cold")
    while places <= ahead + 2 * SIZE:
        for group in list(range(ahead)) * SIZE:
            backlog.add(next(names), group)
        if cold in (members := backlog.close()):
            break
        places += len(members)
    assert cold in members


@pytest.mark.parametrize(("owners", "groups"), [(1, 1), (2, 1), (4096, 1), (64, 64), (1, 4096)])
def test_closing_a_round_reads_each_queued_request_only_a_few_times(owners, groups, monkeypatch):
    backlog, reads, owner = Backlog(), count(), Demand.owner.fget
    for i in range(4096):
        backlog.add(f"t{i * owners // 4096}", i % groups)
    monkeypatch.setattr(Demand, "owner", property(lambda x: (next(reads), owner(x))[1]))
    for _ in range(4):
        assert backlog.close(128)
    assert next(reads) < 4 * 3 * 4096


@pytest.mark.parametrize("seed", range(5))
def test_each_request_is_cancelled_or_sent_once_whatever_comes_between(seed):
    backlog, draws, waiting = Backlog(), random.Random(seed), {}
    for _ in range(60):
        for _ in range(draws.randrange(60)):
            waiting[backlog.add(draws.choice(["", *"abcde"]), draws.randrange(6))] = None
        for ticket in draws.sample(list(waiting), len(waiting) // 4):
            backlog.queue.remove(ticket)
            del waiting[ticket]
        extra, full = backlog.queue.close_extra_round(draws.choice([0, 8])), len(backlog.queue)
        members = backlog.close()
        assert min(full, SIZE / 2) <= len(members) <= SIZE
        assert full > SIZE or not backlog.queue
        for ticket in [*extra, *members]:
            backlog.queue.remove(ticket)
            backlog.queue.count_at_worker(ticket, -1)
            del waiting[ticket]
    assert {ticket for members in backlog.drain() for ticket in members} == set(waiting)
