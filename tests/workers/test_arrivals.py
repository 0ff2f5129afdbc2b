"""The order of a worker's waiting requests, when several routers feed it."""

from hypothesis import given
from hypothesis import strategies as st

from volery.protos.api.request import Precedence
from volery.workers import Request
from volery.workers.arrivals import MOST_PASSES, Arrivals

from support.engines import drain, greedy, ids, load


def order_of(precedences):
    line = Arrivals()
    for number, precedence in enumerate(precedences):
        line.add(number, Precedence(*precedence))
    return list(line)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 5)), max_size=30))
def test_a_routers_order_holds_and_each_request_counts_with_the_highest_bid_behind_it(arrivals):
    order = order_of(arrivals)
    assert sorted(order) == list(range(len(arrivals)))
    for router in "abc":
        own = [number for number in order if arrivals[number][0] == router]
        assert own == sorted(own)
    counted = [
        max(bid for router, bid in arrivals[number:] if router == arrivals[number][0])
        for number in order
    ]
    assert counted == sorted(counted, reverse=True)


def test_a_request_is_passed_only_so_often():
    assert order_of([("a", 0)] + [("b", 9)] * 300).index(0) == MOST_PASSES


def test_a_high_bid_starts_before_another_routers_low_ones(tiny):
    for batching in ("bandit", "fcfs"):
        engine = load(tiny[1], max_running=1, batching=batching)
        for name, router, bid in [("low", "a", 1), ("lower", "a", 0), ("high", "b", 5)]:
            standing = {"ordered": True, "precedence": Precedence(router, bid)}
            engine.add(Request(name, ids(9, bid), greedy(1), **standing))
        assert [x.request_id for x in drain(engine)] == ["high", "low", "lower"]
