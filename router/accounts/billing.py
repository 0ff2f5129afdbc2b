"""One request's account, from its key to its charge.

The payment is fixed when the round closes, and debited when the request ends. So one that the
cluster fails costs nothing, even if it is the router that dies. The parts of a reply that is sent
whole are debited together, when all of it is ready. Its tokens are billed at the same moment, or
not at all, at the price that held when it was let in.
"""

import asyncio
import hashlib
import secrets
import time
from functools import cached_property
from typing import NamedTuple, Self

from volery.protos.api.errors import GenerationFailed, InvalidRequest, Unavailable
from volery.protos.api.money import MICRO, PICO, Charge, to_micro
from volery.router.accounts.bank import Bank, Paid
from volery.router.accounts.prices import FREE, find_price
from volery.router.accounts.records import Bill, Debit, Usage, UsageKey, day_of
from volery.router.scheduling.ticket import Demand, Ticket

MAX_LABEL_CHARACTERS = 256


class Caller(NamedTuple):
    """Who asks, and what it is worth to them. Amounts are in credits."""

    api_key: str = ""
    bid: float | None = None
    value: float | None = None
    request_id: str = ""
    idempotency_key: str = ""
    retry: bool = False  # an earlier attempt may have been charged
    number: int = 0  # in its batch
    batch: "Batch | None" = None
    background: bool = False  # it yields to the requests that are not
    traceparent: str = ""  # W3C's header
    tracestate: str = ""


class Batch:
    """The parts of one HTTP request, each a request of its own. Leaving its block with an error
    frees the parts that are unpaid, and leaving it by a cancellation charges them."""

    def __init__(self, size: int, *, pays_at_end: bool) -> None:
        self.size = size
        self.name = f"#{secrets.token_hex(6)}" if size > 1 else ""  # no tenant's starts with #
        self.pays_at_end, self.failed = pays_at_end, False
        self.admitted = False  # one part answers for all to the quota, credit and request rate
        self.served: dict[int, RequestBilling] = {}  # by number, while they are unpaid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.pays_at_end, self.failed = False, self.failed or isinstance(error, Exception)
        for billing in self.served.values():
            billing.give_up(failed=self.failed)

    async def settle(self) -> list[Charge]:
        """All parts have been served. Their payments go into one transaction."""
        billings, self.served = [self.served[number] for number in range(self.size)], {}
        payments = [billing.pay() for billing in billings]
        return [
            await billing.receipt(paying)
            for billing, paying in zip(billings, payments, strict=True)
        ]


class RequestBilling:
    """Leaving its block charges a request that its client gave up, and frees any other."""

    def __init__(self, bank: Bank, caller: Caller, attempt: str, model: str, base: str) -> None:
        """`model` is `base` or an adapter of it.

        Raises Unauthenticated, Exhausted, InvalidRequest or Unavailable.
        """
        self._account = account = bank.authenticate(caller.api_key)
        if caller.bid is not None and caller.value is not None:
            raise InvalidRequest("bid", "give a bid or a value, not both")
        self._bid = None if caller.bid is None else to_micro("bid", caller.bid)
        self._value = None if caller.value is None else to_micro("value", caller.value)
        if not account and bank.accounts:  # it cannot pay, so it does not outbid those who do
            self._bid = self._value = None
        for name in ("request_id", "idempotency_key"):
            if len(getattr(caller, name)) > MAX_LABEL_CHARACTERS:
                raise InvalidRequest(name, f"is over {MAX_LABEL_CHARACTERS} characters")
        self._bank, self._caller, self._attempt = bank, caller, attempt
        self._model, self._base, self._price = model, base, FREE
        if account:
            account.check_caps(time.time(), is_new=self._is_new)
            account.check_running()
        self.tenant = account.tenant.name if account else ""
        usual = account.tenant.terms.default_bid if account else 0
        self.highest_bid = next(x for x in (self._bid, self._value, usual) if x is not None)
        self.cache_owner = account.tenant.name if account and account.tenant.terms.isolated else ""
        self.used = Usage()  # the router keeps it up to date
        self.resumes, self.resumed_tokens = False, 0
        self.failed = False  # for a failure that the client hung up before reading
        self.ticket = Ticket(Demand(prompt_tokens=0))
        self._content: object = None
        self._open_bid: int | None = None  # None before it bids, and after its round has closed
        self._placed_at = self.queued_s = 0.0
        self._unpriced = self._closed = False
        self._debit: Debit | None = None  # from when it is closed until it is paid or freed
        self._bill: Bill | None = None  # likewise
        self._held_tokens = self._held_cost = self._cost = 0

    def __enter__(self) -> Self:
        if self._account:
            self._account.running += 1
            self._bank.touch(self._account)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._closed:
            self._close()
            self.give_up(failed=isinstance(error, Unavailable | GenerationFailed | InvalidRequest))

    def place_bid(self, demand: Demand, content: object) -> Ticket:
        """A retry has the same idempotency key, bid and `content`. Raises Exhausted."""
        self._placed_at, now = time.monotonic(), time.time()
        bid, batch = self._bid or self._value or 0, self._caller.batch
        if account := self._account:
            self._price = price = find_price(
                self._bank.prices, self._model, self._base, demand.pipeline
            )
            # Again, as others may have passed while this one was tokenised.
            account.check_caps(now, is_new=self._is_new, is_priced=any(price))
            if self._is_new:
                account.count_request(now)
            if batch:
                batch.admitted = True
            account.count_tokens(demand.prompt_tokens, now)
            expected = Usage(1, demand.prompt_tokens, 0, demand.output_tokens)
            self._hold(expected.tokens, sum(price.costs(expected)))
            self._unpriced, self._content = self._bank.away, content
            bid = 0 if self._unpriced else account.open_bid(self._bid, self._value, now)
            self._open_bid = bid
        demand = demand._replace(
            tenant=self.tenant,
            batch=batch.name if batch else "",
            background=self._caller.background,
        )
        self.ticket = Ticket(demand, bid)
        return self.ticket

    def leave_queue(self) -> None:
        """Only the first call counts: a request that moves has had its round."""
        self.queued_s = self.queued_s or time.monotonic() - self._placed_at
        if self._account and self._open_bid is not None:
            self._account.close_bid(self._open_bid, self.ticket.round.payment)
            self._open_bid = None
            self._bank.touch(self._account)

    async def settle(self) -> Charge:
        """The request has been served. Returns once any payment is committed, unless its batch pays
        at the end, and has the true charge then."""
        self._close()
        if (batch := self._caller.batch) and batch.pays_at_end:
            batch.served[self._caller.number] = self
        elif batch and batch.failed:
            self.give_up(failed=True)
        else:
            return await self.receipt(self.pay())
        return await self.receipt(None)

    def pay(self) -> Paid | None:
        if self._bill:
            self._bank.bill(self._bill)
        self._drop_bill()
        debit, self._debit = self._debit, None
        return debit and self._bank.charge(debit)

    async def receipt(self, paying: Paid | None) -> Charge:
        ticket, paid = self.ticket, await asyncio.shield(paying) if paying else 0
        return Charge(
            round=ticket.round.number,
            place=ticket.round.place,
            round_size=ticket.round.size,
            bid=ticket.bid / MICRO,
            payment=(paid or 0) / MICRO,
            queued_s=self.queued_s,
            unpriced=self._unpriced or paid is None,
            cost=self._cost / PICO,
        )

    def give_up(self, failed: bool) -> None:
        """It will not be delivered. It pays only if that is its client's doing."""
        batch = self._caller.batch
        if not (failed or self.failed or self._bank.closing or (batch and batch.failed)):
            self.pay()
            return
        self._drop_bill()
        if self._account and self._debit:
            self._account.owed -= self._debit.amount
            self._debit = None
            self._bank.touch(self._account)

    @property
    def _is_new(self) -> bool:
        return not (self._caller.batch and self._caller.batch.admitted)

    def _hold(self, tokens: int, cost: int) -> None:
        """In place of what it held before."""
        assert self._account
        self._account.held_tokens += tokens - self._held_tokens
        self._account.held_cost += cost - self._held_cost
        self._held_tokens, self._held_cost = tokens, cost
        self._bank.touch(self._account)

    def _drop_bill(self) -> None:
        if self._bill:
            self._bill = None
            self._hold(0, 0)

    def _close(self) -> None:
        closed, self._closed, ticket, used = self._closed, True, self.ticket, self.used
        if closed or not (account := self._account):
            return
        if self._open_bid is not None:
            self.leave_queue()
        account.running -= 1
        now, age_s = time.time(), time.monotonic() - self._placed_at
        # One that was sent and gave nothing keeps its count.
        if used.requests or not ticket.round.number:
            account.count_tokens(used.tokens - ticket.demand.prompt_tokens, now)
        if used.requests:
            key = UsageKey(self.tenant, day_of(now), self._model, ticket.demand.pipeline)
            self._bank.record(key, used)
            if any(costs := self._price.costs(used, self.resumed_tokens)):
                self._bill = Bill(key, *costs, self._retry_digest, now - age_s, now)
                self._cost = self._bill.cost
        self._hold(0, self._cost)
        if ticket.round.payment or (self._caller.retry and used.requests):
            label, once = self._caller.request_id or self._attempt, self._retry_digest
            self._debit = Debit(
                ticket.demand.tenant,
                ticket.round.payment,
                self._attempt,
                once,
                self._model,
                label,
                self.resumes,
                age_s,
            )

    @cached_property
    def _retry_digest(self) -> str | None:
        if not (key := self._caller.idempotency_key):
            return None
        same = (
            self.tenant,
            self._model,
            key,
            self._caller.number,
            self._bid,
            self._value,
            self._content,
        )
        return hashlib.sha256(repr(same).encode()).hexdigest()
