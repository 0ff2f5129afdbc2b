"""The auction against brute force, and admission, with no sockets and no model."""

import random
from collections import Counter
from fractions import Fraction
from itertools import permutations, product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from volery.protos.api.errors import Exhausted
from volery.router.accounts.account import Account
from volery.router.accounts.records import Tenant, Terms
from volery.router.scheduling.ticket import Stage

from support.dispatchers import BLOCK, Dispatching

UNIT = 10**6  # so that rounding a payment down to a micro-credit hardly shows
A, B, C = ([letter] * 40 for letter in (1, 2, 3))

bids = st.integers(0, 9).map(UNIT.__mul__)
rounds = st.lists(
    st.tuples(st.text("ab", max_size=3), st.sampled_from("xyz"), bids), min_size=2, max_size=6
)
cached = st.lists(st.text("ab", max_size=3), max_size=2)


def prompt(word):
    return [ord(letter) for letter in word for _ in range(BLOCK)]


def close(workers, requests):
    """The tickets of one round, in order of arrival."""
    blocker = workers.block()
    tickets = [workers.submit(prefix, tenant=tenant, bid=bid) for prefix, tenant, bid in requests]
    assert workers.finish(blocker) == sorted(tickets, key=lambda ticket: ticket.round.place)
    return tickets


def hold(round_, resident=(), **options):
    workers = Dispatching(0, **options)
    workers.join(holds=map(prompt, resident))
    return close(workers, [(prompt(word), tenant, bid) for word, tenant, bid in round_])


def allowed_orders(round_, resident):
    """Those that keep together the requests of each prefix that is not resident."""
    words = [word for word, *_ in round_]
    prefixes = {word[:n] for word in words for n in range(1, len(word) + 1)}
    binding = [p for p in prefixes if not any(word.startswith(p) for word in resident)]

    def together(order, prefix):
        places = [place for place, i in enumerate(order) if words[i].startswith(prefix)]
        return places[-1] - places[0] < len(places)

    return [x for x in permutations(range(len(words))) if all(together(x, p) for p in binding)]


def welfare(order, values):
    last = len(order) - 1
    return Fraction(sum(values[i] * (last - place) for place, i in enumerate(order)), last)


def order_of(tickets):
    return tuple(sorted(range(len(tickets)), key=lambda i: tickets[i].round.place))


def assert_vcg(tickets, orders):
    order, values = order_of(tickets), [ticket.bid for ticket in tickets]
    assert order in orders
    assert welfare(order, values) == max(welfare(x, values) for x in orders)
    for tenant in {ticket.demand.tenant for ticket in tickets}:
        own = [ticket for ticket in tickets if ticket.demand.tenant == tenant]
        others = [0 if ticket in own else ticket.bid for ticket in tickets]
        harm = max(welfare(x, others) for x in orders) - welfare(order, others)
        assert 0 <= harm - sum(ticket.round.payment for ticket in own) < len(own)
    for ticket in tickets:
        share = Fraction(len(tickets) - ticket.round.place, len(tickets) - 1)
        assert 0 <= ticket.round.payment <= ticket.bid * share


@settings(max_examples=200)
@given(rounds, cached, st.booleans())
def test_order_and_payments_equal_brute_force(round_, resident, lifts):
    tickets = hold(round_, resident, lift_resident=lifts)
    assert_vcg(tickets, allowed_orders(round_, resident if lifts else ()))


@settings(max_examples=300)
@given(rounds, cached, st.lists(bids, min_size=6, max_size=6))
def test_no_tenant_gains_by_misreporting(round_, resident, lies):
    values = [value if tenant == "x" else 0 for _, tenant, value in round_]

    def utility(reports):
        tickets = hold(reports, resident)
        paid = sum(ticket.round.payment for ticket in tickets if ticket.demand.tenant == "x")
        return welfare(order_of(tickets), values) - paid

    told = [(w, t, lie if t == "x" else b) for (w, t, b), lie in zip(round_, lies, strict=False)]
    assert utility(told) < utility(round_) + len(round_)  # micro-credits of rounding


def test_three_tenants_that_share_nothing():
    tickets = hold([("", "x", 2), ("", "y", 10), ("", "z", 6)])
    assert [(x.round.place, x.round.payment) for x in tickets] == [(3, 0), (1, 4), (2, 1)]


def test_with_no_queue_nobody_waits_or_pays():
    workers = Dispatching(1)
    tickets = [workers.submit(tenant=tenant, bid=UNIT) for tenant in "xyz"]
    assert [(x.stage, x.round.size, x.round.payment) for x in tickets] == [(Stage.SENT, 1, 0)] * 3


@pytest.mark.parametrize(
    ("admission", "order"),
    [("auction", (3, 1, 2, 0)), ("prefix", (0, 2, 1, 3)), ("fcfs", (0, 1, 2, 3))],
)
def test_each_kind_of_admission(admission, order):
    round_ = [(word, f"t{i}", i * UNIT) for i, word in enumerate("abab")]
    tickets = hold(round_, admission=admission)
    assert order_of(tickets) == order
    assert (
        any(x.round.payment for x in tickets)
        == tickets[0].round.ordered
        == (admission == "auction")
    )


def test_only_what_may_be_pinned_is_lifted():
    workers = Dispatching(0, pin_fraction=0.15)
    workers.join(kv_tokens=400, holds=[A, B])  # 15 blocks, and each prefix has 10
    tickets = close(workers, zip([A, A, B, B], "wxyz", (9, 1, 6, 2), strict=True))
    assert [(x.round.place, x.round.pinned_blocks) for x in tickets] == [
        (1, 10),
        (4, 10),
        (2, 0),
        (3, 0),
    ]


@given(st.lists(st.tuples(st.sampled_from("xyz"), bids), min_size=6, max_size=6))
def test_in_an_overflowing_round_what_the_last_one_left_goes_first(offers):
    first, second, *cold = ([letter] * 100 for letter in range(1, 5))
    workers = Dispatching(0)
    workers.join(kv_tokens=260)
    earlier = [workers.submit(prefix) for prefix in (cold[0], first, second)]
    workers.finish(*earlier[:2])
    workers.dispatcher.start(earlier[2])
    workers.all[0].wants_round = lambda queue: False
    prefixes = [cold[0], first, cold[1], second, cold[0], first]
    tickets = [
        workers.submit(p, tenant=t, bid=b) for p, (t, b) in zip(prefixes, offers, strict=True)
    ]
    del workers.all[0].wants_round
    workers.finish(earlier[2])
    if any(bid for _, bid in offers):
        later = (0, 4, 2), (4, 0, 2), (2, 0, 4), (2, 4, 0)
        assert_vcg(tickets, [a + b for a, b in product(permutations((1, 3, 5)), later)])


def test_behind_another_tenants_backlog_a_request_is_in_the_next_round():
    workers = Dispatching(1)
    blocker = workers.block()
    for _ in range(1000):
        workers.submit(tenant="flood", bid=5 * UNIT)
    late = workers.submit(tenant="late", bid=UNIT)
    assert late in workers.finish(blocker)
    assert (late.round.size, len(workers.worker_of(late).generation)) == (128, 873)


def test_tenants_share_the_places_of_full_rounds_evenly():
    workers = Dispatching(1, round_size=4)
    sent = [workers.block()]
    for tenant, count in {"x": 50, "y": 30, "z": 30}.items():
        for _ in range(count):
            workers.submit(own=60, tenant=tenant, bid=ord(tenant))
    for _ in range(6):
        sent = workers.finish(*sent)
    assert Counter(x.demand.tenant for x in workers.sent[1:]) == {"x": 8, "y": 8, "z": 8}


@pytest.mark.parametrize("tenant", ["t0", "poor"])
@pytest.mark.parametrize("most", [12, 1000])
def test_under_endless_high_bids_a_zero_bidder_is_soon_served_or_refused(tenant, most):
    workers, draws = Dispatching(1, round_size=4, max_queue=most), random.Random(0)
    sent = [workers.block()]

    def flood():
        for _ in range(12):
            workers.submit(own=60, tenant=f"t{draws.randrange(3)}", bid=draws.randint(1, UNIT))

    flood()
    ahead, zero = len(workers.all[0].generation), workers.submit(own=60, tenant=tenant)
    for _ in range(ahead + 1):
        flood()
        sent = workers.finish(*sent)
    assert zero in (workers.refused if most == 12 else workers.sent)
    assert zero.round.payment == 0


def test_a_full_queue_sheds_its_lowest_bid_the_newest_first():
    workers = Dispatching(1, max_queue=3)
    workers.block()
    tickets = [workers.submit(bid=bid) for bid in (1, 5, 1, 7, 0, 2)]
    assert workers.refused == [tickets[2], tickets[4], tickets[0]]
    assert all(isinstance(x.refusal, Exhausted) and not x.round.payment for x in workers.refused)


def test_nothing_is_shed_while_another_workers_queue_has_room():
    workers = Dispatching(2, max_queue=4)
    workers.hold(workers.all[0], prefix := [1] * 4000)
    for _ in range(70):
        workers.submit(prefix, max_tokens=1)
        assert not workers.refused or all(len(view.generation) == 4 for view in workers.all)
    assert workers.refused


@given(st.integers(0, 50), st.lists(st.tuples(st.integers(0, 30), st.floats(0, 1)), max_size=20))
def test_open_bids_and_payments_never_exceed_the_balance(balance, offers):
    account, open_bids, paid = Account(Tenant("x", Terms(), balance)), [], 0
    for bid, chance in offers:
        open_bids.append(account.open_bid(bid, None, 0))
        assert open_bids[-1] == min(bid, balance - paid - sum(open_bids[:-1]))
        if chance > 0.5:
            account.close_bid(oldest := open_bids.pop(0), payment := int(oldest * chance))
            paid += payment
