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
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Self

from volery.protos.api.errors import Exhausted, GenerationFailed, InvalidRequest, Unavailable
from volery.protos.api.money import MICRO, PICO, Charge, to_micro
from volery.router.accounts.account import Account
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


class _Hold:
    """Some of a tenant's quota and credit, which its other requests cannot use."""

    def __init__(self, bank: Bank, account: Account) -> None:
        self._bank, self._account = bank, account
        self.tokens = self.cost = 0

    def set(self, tokens: int, cost: int) -> None:
        self._account.held_tokens += tokens - self.tokens
        self._account.held_cost += cost - self.cost
        self.tokens, self.cost = tokens, cost
        self._bank.touch(self._account)


class Batch:
    """The parts of one HTTP request, each a request of its own. Leaving its block with an error
    fails the parts that are unpaid, and leaving it by a cancellation charges them."""

    def __init__(self, size: int, *, pays_at_end: bool) -> None:
        self.size = size
        self.name = f"#{secrets.token_hex(6)}" if size > 1 else ""  # no tenant's starts with #
        self.pays_at_end = pays_at_end
        self.prompt_tokens = 0  # of all parts. Set it before any of several starts
        self.failure: type[Exception] | None = None
        self.admitted = False  # the first part answers for all to the tenant's caps
        self.delivered = self.ended = False
        self.uncount: Callable[[], None] | None = None  # the first part's
        self.waiting: _Hold | None = None  # for the parts that have not bid yet
        self.served: dict[int, RequestBilling] = {}  # by number, while they are unpaid
        self.paid: set[int] = set()  # the numbers of those that paid as they finished

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.pays_at_end, self.failure = (
            False,
            type(error) if isinstance(error, Exception) else None,
        )
        self.ended = True
        if self.waiting:
            self.waiting.set(0, 0)
        if self.uncount and isinstance(error, Exhausted) and not self.delivered:
            self.uncount()
        for billing in self.served.values():
            billing.give_up()
        self.uncount = None  # or the two would wait for the garbage collector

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
            if self._is_new:
                account.check_caps(time.time())
            account.check_running()
        self.tenant = account.tenant.name if account else ""
        usual = account.tenant.terms.default_bid if account else 0
        self.highest_bid = next(x for x in (self._bid, self._value, usual) if x is not None)
        self.cache_owner = account.tenant.name if account and account.tenant.terms.isolated else ""
        self.used = Usage()  # the router keeps it up to date
        self.resumes, self.resumed_tokens = False, 0
        self.failure: type[Exception] | None = None  # even if the client hung up before reading it
        self.ticket = Ticket(Demand(prompt_tokens=0))
        self._content: object = None
        self._open_bid: int | None = None  # None before it bids, and after its round has closed
        self._placed_at = self.queued_s = 0.0
        self._unpriced = self._closed = self._counted = self._delivered = False
        self._debit: Debit | None = None  # from when it is closed until it is paid or freed
        self._bill: Bill | None = None  # likewise
        self._held = account and _Hold(bank, account)
        self._cost = 0

    def __enter__(self) -> Self:
        if self._account:
            self._account.running += 1
            self._bank.touch(self._account)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if not self._closed:
            self._close()
            if isinstance(error, Unavailable | GenerationFailed | InvalidRequest):
                self.failure = type(error)
            elif isinstance(error, Exhausted) and not (self._caller.batch or self.used.requests):
                self._uncount()
            self.give_up()

    def place_bid(self, demand: Demand, content: object) -> Ticket:
        """A retry has the same idempotency key, bid and `content`. Raises Exhausted."""
        self._placed_at, now = time.monotonic(), time.time()
        bid, batch = self._bid or self._value or 0, self._caller.batch
        if account := self._account:
            self._price = find_price(self._bank.prices, self._model, self._base, demand.pipeline)
            expected = self._priced(demand.prompt_tokens, demand.output_tokens)
            if self._is_new:
                self._let_in(account, demand, now)
            elif batch and (waiting := batch.waiting):
                tokens, cost = waiting.tokens - expected.tokens, waiting.cost - expected.cost
                waiting.set(max(tokens, 0), max(cost, 0))
            account.count_tokens(demand.prompt_tokens, now)
            self._hold(expected.tokens, expected.cost)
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

    @property
    def seed(self) -> int | None:
        """Attempts that pay for one answer's tokens must draw the same answer. Bid first."""
        digest = any(self._price) and self._retry_digest
        return int(digest[:15], 16) if digest else None

    def note_delivery(self) -> None:
        """Some of its output has gone to its client."""
        self._delivered = True
        if batch := self._caller.batch:
            batch.delivered = True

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
        elif batch and batch.failure:
            self.give_up()
        else:
            if batch:
                batch.paid.add(self._caller.number)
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

    def give_up(self) -> None:
        """It will not be delivered whole. It pays only if that is its client's doing, as is a
        refusal after output, which a client can bring about once it has all that it wants."""
        batch = self._caller.batch
        excused = (InvalidRequest, Exhausted) if self._delivered else ()
        failures = filter(None, (self.failure, batch.failure if batch else None))
        if not self._bank.closing and all(issubclass(x, excused) for x in failures):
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

    def _let_in(self, account: Account, demand: Demand, now: float) -> None:
        """With the rest of its batch, which is then not judged again."""
        batch, rest = self._caller.batch, Usage()
        if batch and batch.size > 1:
            prompt_tokens = max(batch.prompt_tokens - demand.prompt_tokens, 0)
            rest = self._priced(prompt_tokens, (batch.size - 1) * demand.output_tokens)
        # Again, as others may have passed while this one was tokenised.
        account.check_caps(now, is_priced=any(self._price), rest=rest)
        account.count_request(now)
        self._counted = True
        if batch and not batch.ended:  # else this part is about to be cancelled
            batch.admitted, batch.uncount = True, self._uncount
            batch.waiting = _Hold(self._bank, account)
            batch.waiting.set(rest.tokens, rest.cost)

    def _uncount(self) -> None:
        """It was let in, and then shed."""
        if self._account and self._counted:
            self._account.count_request(time.time(), -1)
            self._bank.touch(self._account)

    def _priced(self, prompt_tokens: int, output_tokens: int) -> Usage:
        used = Usage(1, prompt_tokens, 0, output_tokens)
        return used._replace(cost=sum(self._price.costs(used)))

    def _hold(self, tokens: int, cost: int) -> None:
        """In place of what it held before."""
        assert self._held
        self._held.set(tokens, cost)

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
                prompt, output, resumed = costs
                once, resumes = self._retry_digest, self.resumes
                self._bill = Bill(key, prompt, output, once, now - age_s, now, resumes, resumed)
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
