"""Autobidders on a simulated cluster, over one period of their budgets."""

import random
from dataclasses import replace
from typing import Any

from volery.bench.simulator.simulation import Simulation
from volery.bench.simulator.worker import Hardware
from volery.bench.workloads.traces import Row, Trace
from volery.protos.api.money import MICRO
from volery.router.accounts.account import Account
from volery.router.accounts.records import Tenant, Terms
from volery.router.options import RouterOptions
from volery.router.scheduling.dispatcher import Dispatcher
from volery.router.scheduling.ticket import Stage, Ticket

PERIOD_S = 600
# Credits, for each thousand requests of the run. The last is more than its tenant can spend.
BUDGETS = {"small": 1, "medium": 5, "large": 15, "unbound": 10_000}
_BURST = 100


class _Accountant(Dispatcher):
    """Takes each request's value through its tenant's real account."""

    def __init__(self, hardware: Hardware, requests: int) -> None:
        super().__init__(RouterOptions())
        self.simulation = Simulation(hardware, self)
        budgets = {name: each * requests * MICRO // 1000 for name, each in BUDGETS.items()}
        self.accounts = {
            name: Account(Tenant(name, Terms(budget=budget, period_s=PERIOD_S), budget))
            for name, budget in budgets.items()
        }
        self.spending: dict[str, list[tuple[float, int]]] = {name: [(0, 0)] for name in budgets}

    def submit(self, ticket: Ticket) -> None:
        account, deliver = self.accounts[ticket.demand.tenant], ticket.notify
        ticket.bid = account.open_bid(None, ticket.bid, self.simulation.now)

        def notify(_: Ticket) -> None:
            account.close_bid(ticket.bid, ticket.round.payment)
            deliver(ticket)

        ticket.notify = notify
        super().submit(ticket)

    def end(self, ticket: Ticket) -> None:
        if ticket.round.payment and ticket.stage is not Stage.ENDED:
            account, spending = (
                self.accounts[ticket.demand.tenant],
                self.spending[ticket.demand.tenant],
            )
            account.owed -= ticket.round.payment
            account.set_balance(account.tenant.balance - ticket.round.payment)
            spending.append((self.simulation.now, spending[-1][1] + ticket.round.payment))
        super().end(ticket)


def pace_budgets(requests: int, seed: int = 0) -> list[dict[str, Any]]:
    """Bursts come at random times, on a worker that is busy for 70% of them. Values are exponential
    with a mean of one credit. Shares are of each tenant's budget."""
    draws = random.Random(seed)
    times = sorted(draws.uniform(0, 0.99 * PERIOD_S) for _ in range(requests // _BURST))
    rows = [
        Row(
            times[i // _BURST],
            512,
            2,
            [i],
            draws.choice([*BUDGETS]),
            round(MICRO * draws.expovariate(1)),
        )
        for i in range(_BURST * len(times))
    ]
    trace, hardware = (
        Trace(rows, 512),
        Hardware(speeds=[1], kv_tokens=65_536, block_size=512, step_tokens=2048),
    )
    speed = hardware.uncached_seconds(trace) / (0.7 * PERIOD_S)
    accountant = _Accountant(replace(hardware, speeds=[speed]), requests)
    accountant.simulation.run(trace)

    results = []
    for name, spending in accountant.spending.items():
        budget = accountant.accounts[name].tenant.terms.budget
        moments = [PERIOD_S * i / 100 for i in range(101)]
        curve = [max(x for at, x in spending if at <= moment) / budget for moment in moments]
        shares = {
            "spent": spending[-1][1] / budget,
            "first_half": curve[50] * budget / max(spending[-1][1], 1),
        }
        results.append({"tenant": name, "budget": budget / MICRO, **shares, "curve": curve})
    return results
