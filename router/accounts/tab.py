"""One request's account, from its key to its charge.

The payment is fixed when the round closes, and debited when the request ends. So one that the
cluster fails costs nothing, even if it is the router that dies.
"""

import asyncio
import hashlib
import time
from typing import NamedTuple, Self

from volery.protos.errors import GenerationFailed, InvalidRequest, Unavailable
from volery.protos.money import MICRO, Charge, to_micro
from volery.router.accounts.bank import Bank, Paid
from volery.router.accounts.records import Debit, Usage
from volery.router.desk import Ticket

MAX_LABEL_CHARACTERS = 256


class Offer(NamedTuple):
    """Who asks, and what it is worth to them. Amounts are in credits."""

    api_key: str = ""
    bid: float | None = None
    value: float | None = None
    request_id: str = ""
    idempotency_key: str = ""
    number: int = 0  # in its batch
    batch_failed: asyncio.Event | None = None  # set before the rest of its batch is cancelled

    def part(self, number: int, batch_failed: asyncio.Event) -> "Offer":
        return self._replace(number=number, batch_failed=batch_failed)


class Tab:
    """Leaving its block charges a request that its client gave up, and frees any other."""

    def __init__(self, bank: Bank, offer: Offer, attempt: str, model: str) -> None:
        """Raises Unauthenticated, Exhausted, InvalidRequest or Unavailable."""
        self._account = account = bank.authenticate(offer.api_key)
        if offer.bid is not None and offer.value is not None:
            raise InvalidRequest("bid", "give a bid or a value, not both")
        self._bid = None if offer.bid is None else to_micro("bid", offer.bid)
        self._value = None if offer.value is None else to_micro("value", offer.value)
        for name in ("request_id", "idempotency_key"):
            if len(getattr(offer, name)) > MAX_LABEL_CHARACTERS:
                raise InvalidRequest(name, f"is over {MAX_LABEL_CHARACTERS} characters")
        if account:
            account.check_running()
            account.check_rate(time.time())
        self.tenant = account.tenant.name if account else ""
        usual = account.tenant.terms.default_bid if account else 0
        self.highest_bid = next(x for x in (self._bid, self._value, usual) if x is not None)
        self.cache_owner = account.tenant.name if account and account.tenant.terms.isolated else ""
        self.used = Usage()  # the caller keeps it up to date
        self.failed = False  # for a failure that the client hung up before reading
        self._bank, self._offer, self._attempt, self._model = bank, offer, attempt, model
        self.ticket = Ticket(prompt_tokens=0)
        self._content: object = None
        self._open_bid: int | None = None  # None before it bids, and after its round has closed
        self._placed_at = self.queued_s = 0.0
        self._unpriced = self._closed = False

    def __enter__(self) -> Self:
        if self._account:
            self._account.running += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        failed = isinstance(error, Unavailable | GenerationFailed | InvalidRequest)
        failed |= bool(self._offer.batch_failed and self._offer.batch_failed.is_set())
        self._close(pays=not (failed or self.failed or self._bank.closing))

    def place_bid(self, ticket: Ticket, content: object) -> None:
        """A retry has the same idempotency key, bid and `content`. Raises Exhausted."""
        self._placed_at, now = time.monotonic(), time.time()
        if not (account := self._account):
            self.ticket, ticket.bid = ticket, self._bid or self._value or 0
            return
        account.check_rate(now)  # again, as others may have passed while this one was tokenised
        account.count_tokens(ticket.prompt_tokens, now)
        self.ticket, self._unpriced = ticket, self._bank.away
        self._open_bid = 0 if self._unpriced else account.open_bid(self._bid, self._value, now)
        ticket.tenant, ticket.bid = account.tenant.name, self._open_bid
        self._content = content

    def leave_queue(self) -> None:
        """Only the first call counts: a request that moves has had its round."""
        self.queued_s = self.queued_s or time.monotonic() - self._placed_at
        if self._account and self._open_bid is not None:
            self._account.close_bid(self._open_bid, self.ticket.payment)
            self._open_bid = None

    async def settle(self) -> Charge:
        """The request has been served. Returns once any payment is committed."""
        ticket, paying = self.ticket, self._close(pays=True)
        paid = await asyncio.shield(paying) if paying else 0
        amounts = ticket.bid / MICRO, (paid or 0) / MICRO
        unpriced = self._unpriced or paid is None
        return Charge(
            ticket.round, ticket.place, ticket.round_size, *amounts, self.queued_s, unpriced
        )

    def _close(self, pays: bool) -> Paid | None:
        if self._closed or not (account := self._account):
            return None
        self._closed, ticket, used = True, self.ticket, self.used
        if self._open_bid is not None:
            self.leave_queue()
        account.running -= 1
        if used.requests or not ticket.round:  # one that was sent and gave nothing keeps its count
            uncounted = used.prompt_tokens + used.output_tokens - ticket.prompt_tokens
            account.count_tokens(uncounted, time.time())
        if used.requests:
            self._bank.record(account.tenant.name, self._model, used)
        if not (pays and ticket.payment):
            account.owed -= ticket.payment
            return None
        label = self._offer.request_id or self._attempt
        once = None
        if key := self._offer.idempotency_key:
            same = ticket.tenant, key, self._offer.number, self._bid, self._value, self._content
            once = hashlib.sha256(repr(same).encode()).hexdigest()
        debit = Debit(ticket.tenant, ticket.payment, self._attempt, once, self._model, label)
        return self._bank.charge(debit)
