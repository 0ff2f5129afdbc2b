"""Background requests wait behind all others, and have the workers while nobody else wants them."""

from collections import Counter

import pytest

from volery.protos.api.errors import Exhausted
from volery.protos.api.request import Precedence
from volery.router.scheduling.ticket import Stage
from volery.workers.arrivals import Arrivals

from support.dispatchers import STEP, Dispatching

A = [1] * 40


def backlog(workers, count, prefix=(), **fields):
    return [workers.submit(prefix, own=STEP, background=True, **fields) for _ in range(count)]


def standing(ticket):
    return Precedence("router", ticket.round.precedence, ticket.round.number)


def test_a_request_goes_at_once_past_a_backlog_that_fills_the_queue():
    workers = Dispatching(1, max_queue=20)
    backlog(workers, 30)
    assert len(workers.refused) == 30 - 2 - 20
    workers.dispatcher.check_room("", 0, STEP)
    others = [workers.submit(own=STEP) for _ in range(22)]
    assert [x.stage for x in others] == [Stage.SENT] * 2 + [Stage.QUEUED] * 20
    assert all(x.demand.background for x in workers.refused)


@pytest.mark.parametrize("background", [False, True])
def test_the_early_check_looks_at_the_queue_that_a_request_would_join(background):
    workers = Dispatching(1, max_queue=2)
    for _ in range(4):
        workers.submit(own=STEP, background=background)
    workers.dispatcher.check_room("", 0, STEP, not background)
    with pytest.raises(Exhausted):
        workers.dispatcher.check_room("", 9 * background, STEP, background)


def test_no_background_round_closes_while_others_wait():
    workers = Dispatching(1, round_size=2)
    others = [workers.submit(own=STEP) for _ in range(2)]
    waiting = backlog(workers, 2)
    others += [workers.submit(own=STEP) for _ in range(4)]
    assert workers.finish(*others[:2]) == others[2:4]
    assert workers.finish(*others[2:4]) == others[4:]
    assert workers.finish(*others[4:]) == waiting


def test_it_pays_nothing_whatever_it_bids_and_adds_to_nobodys_payment():
    def payments(background):
        workers = Dispatching(1)
        first = workers.block()
        rows = backlog(workers, background, bid=10**6, tenant="c")
        bidders = [workers.submit(bid=bid, tenant=name) for name, bid in (("a", 50), ("b", 90))]
        workers.finish(first)
        assert all(x.stage is Stage.SENT and x.bid == x.round.payment == 0 for x in rows)
        return [x.round.payment for x in bidders]

    assert payments(5) == payments(0) == [0, 50]


def test_it_spreads_over_idle_workers_and_over_one_that_joins():
    workers = Dispatching(2)
    rows = backlog(workers, 40)
    assert Counter(x.assignment.worker_id for x in rows) == {"w0": 20, "w1": 20}
    new = workers.join()
    assert sum(workers.worker_of(x) is new and x.stage is Stage.SENT for x in rows) >= 5


def test_a_backlog_does_not_drive_others_from_their_prefix():
    workers = Dispatching(0)
    home = workers.join(holds=[A])
    backlog(workers, 200, pipeline="p")
    backlog(workers, 200)
    workers.join(kv_tokens=50)  # too small to take any over
    assert workers.worker_of(workers.submit(A)) is home


def test_the_worker_lets_others_pass_it_even_after_a_move():
    workers = Dispatching(1)
    rows = [*backlog(workers, 2, pipeline="p"), *backlog(workers, 1, pipeline="p", urgent=True)]
    other, line = workers.submit(pipeline="p"), Arrivals()
    for ticket in workers.sent:
        line.add(ticket, standing(ticket))
    assert list(line) == [other, *rows]
    assert not any(x.round.ordered for x in rows)
