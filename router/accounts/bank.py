"""Keeps the router's accounts in step with the ledger, from one thread beside the event loop.

Whatever gathers during one write goes into the next, so a busy router commits many charges at once.
A charge that cannot be confirmed in time is waived, and refunded if it turns out to be committed.
"""

import asyncio
import contextlib
import hmac
import logging
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from sqlalchemy import Connection

from volery.protos.api.errors import Unauthenticated, Unavailable, first_line
from volery.protos.wire.frames import TenantUse
from volery.router.accounts import ledger
from volery.router.accounts.account import Account
from volery.router.accounts.database import Database
from volery.router.accounts.prices import PriceList, read_prices
from volery.router.accounts.records import Bill, Debit, Tenant, Usage, UsageKey, key_digest
from volery.router.accounts.usage import UsageBatch, write_usage

logger = logging.getLogger(__name__)

REFRESH_S = 1.0  # how soon another router's changes show, and usage is written
PATIENCE_S = 3.0  # a database that takes longer is away

T = TypeVar("T")
Paid = asyncio.Future[int | None]  # None if it was waived


class Bank:
    def __init__(
        self,
        database: Database,
        admin_digest: str,
        require_keys: bool = False,
        key_digests: tuple[str, ...] = (),
    ) -> None:
        self._require_keys, self._key_digests = require_keys or bool(key_digests), set(key_digests)
        self.accounts: dict[str, Account] | None = None  # None until the ledger has been read
        self.prices: PriceList = {}
        self.away = False
        self.closing = False  # the router is stopping, so a cancellation is not its client's doing
        self._database, self._admin_digest = database, admin_digest
        self._thread = ThreadPoolExecutor(1, "ledger")
        self._by_key: dict[str, Account] = {}
        self._debits: list[tuple[Debit, Paid]] = []
        self._writing: list[tuple[Debit, Paid]] = []
        self._refunds: list[Debit] = []
        self._usage, self._unconfirmed_usage = UsageBatch(1), UsageBatch(0)
        self._writer = secrets.token_hex(8)
        self._reading = asyncio.Lock()
        self._readers: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._wake = asyncio.Event()
        self._refreshed_at = -REFRESH_S
        self.use_changed = asyncio.Event()  # there may be news for `take_use`
        self._in_use: set[Account] = set()
        self._elsewhere: dict[Hashable, dict[str, TenantUse]] = {}  # by router

    async def start(self) -> None:
        """Returns after one attempt to read the tenants, whether or not it worked."""
        tried = asyncio.Event()
        self._keeper = asyncio.create_task(self._keep(tried))
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(tried.wait(), 10 * PATIENCE_S)

    async def stop(self) -> None:
        """Writes what is left, if the database allows."""
        self._keeper.cancel()
        await asyncio.wait([self._keeper])
        self._refreshed_at = -REFRESH_S
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE_S):
                await self._sync()
                if self._usage.rows and not self.away:  # they were behind an unconfirmed batch
                    self._refreshed_at = -REFRESH_S
                    await self._sync()
                await self._run(self._database.close)
        self._thread.shutdown(wait=False, cancel_futures=True)

    @property
    def open_to_all(self) -> bool:
        return self.accounts == {} and not self._require_keys

    def authenticate(self, api_key: str) -> Account | None:
        """None if everyone is served, and for a key of the settings, which is no tenant's."""
        if self._key_digests and api_key and key_digest(api_key) in self._key_digests:
            return None
        if self.accounts is None:
            raise Unavailable("the router cannot read its tenants from the ledger")
        if self.open_to_all:
            return None
        if not (account := self.find(api_key)):
            raise Unauthenticated(
                "the API key is unknown or revoked" if api_key else "this cluster needs an API key"
            )
        return account

    def find(self, api_key: str) -> Account | None:
        return self._by_key.get(key_digest(api_key))

    def is_admin(self, key: str) -> bool:
        return hmac.compare_digest(key_digest(key), self._admin_digest)

    def authenticate_admin(self, key: str) -> None:
        if not self.is_admin(key):
            raise Unauthenticated("this needs the cluster's admin key")

    def authenticate_anyone(self, key: str) -> None:
        if not self.is_admin(key):
            self.authenticate(key)

    def account(self, name: str) -> Account:
        assert self.accounts
        return self.accounts[name]

    def charge(self, debit: Debit) -> Paid:
        """The amount stops being owed when the result is set."""
        paid: Paid = asyncio.get_running_loop().create_future()
        self._debits.append((debit, paid))
        if self.away:
            self._waive()
        self._wake.set()
        return paid

    def record(self, key: UsageKey, used: Usage) -> None:
        self._usage.add(key, used)
        self.account(key.tenant).unwritten_tokens += used.tokens

    def bill(self, bill: Bill) -> None:
        self._usage.add_bill(bill)
        self.account(bill.key.tenant).unwritten_cost += bill.cost

    def touch(self, account: Account) -> None:
        """Its use has changed."""
        self._in_use.add(account)
        self.use_changed.set()

    def take_use(self) -> dict[str, TenantUse]:
        uses = {account: use for account in self._in_use if any(use := account.take_use())}
        self._in_use = set(uses)
        return {account.tenant.name: use for account, use in uses.items()}

    def note_use(self, router: Hashable, uses: Mapping[str, TenantUse], now: float) -> None:
        """All that tenants now use of another router."""
        before = self._elsewhere.pop(router, {})
        known = {name: use for name, use in uses.items() if name in (self.accounts or ())}
        for name in {*before, *known}:
            self.account(name).note_use(
                before.get(name, TenantUse()), known.get(name, TenantUse()), now
            )
        if known:
            self._elsewhere[router] = known

    async def follow_ledger(self) -> None:
        with contextlib.suppress(Unavailable):
            await self.administer(lambda _: None)

    async def administer(self, action: Callable[[Connection], T]) -> T:
        """Run it in a transaction. When this returns, the router acts on what it changed."""

        result, tenants, prices = await self._transact(
            lambda db: (action(db), ledger.read_tenants(db), read_prices(db))
        )
        self._adopt(tenants, prices)
        return result

    async def read(self, reader: str, query: Callable[[Connection], T]) -> T:
        """Readers take turns, so a charge waits behind one query at most, however many they ask."""
        async with self._readers[reader], self._reading:
            return await self._transact(query, "")

    async def _transact(
        self, action: Callable[[Connection], T], if_late: str = "; the change may yet be made"
    ) -> T:
        def run() -> T:
            with self._database.transaction() as db:
                return action(db)

        if self.away:
            raise Unavailable(f"the ledger at {self._database.name} is away")
        try:
            async with asyncio.timeout(3 * PATIENCE_S):
                return await self._run(run)
        except TimeoutError:
            raise Unavailable(f"the ledger does not answer{if_late}") from None

    async def _keep(self, tried: asyncio.Event) -> None:
        while True:
            sync = asyncio.create_task(self._sync())
            try:
                await asyncio.shield(sync)
            except asyncio.CancelledError:
                await asyncio.wait([sync], timeout=PATIENCE_S)
                raise
            tried.set()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_S):
                    await self._wake.wait()
            if self.away:
                await asyncio.sleep(REFRESH_S)

    async def _sync(self) -> None:
        self._wake.clear()
        late = asyncio.get_running_loop().call_later(PATIENCE_S, self._lose, "it does not answer")
        try:
            refresh = self.away or time.monotonic() - self._refreshed_at >= REFRESH_S
            await self._write(refresh)
            if refresh:
                self._adopt(*await self._run(self._refresh))
                self._refreshed_at = time.monotonic()
        except Exception as error:  # whatever it is, the router serves on
            self._lose(first_line(error))
        else:
            if self.away:
                logger.warning("the ledger is back")
            self.away = False
            if self._refunds:
                self._wake.set()
        finally:
            late.cancel()

    async def _write(self, with_usage: bool) -> None:
        if with_usage and not self._unconfirmed_usage.rows:
            self._unconfirmed_usage, self._usage = self._usage, UsageBatch(self._usage.number + 1)
        self._writing, self._debits = (writing := self._debits), []
        debits, refunds = [debit for debit, _ in self._writing], self._refunds.copy()
        used = (batch := self._unconfirmed_usage).by_tenant()
        if not (names := {each.tenant for each in debits + refunds} | used.keys()):
            return

        def write() -> tuple[list[int], dict[str, int], list[Tenant]]:
            with self._database.transaction() as db:
                balances, now = ledger.lock(db, names), time.time()
                ledger.refund(db, refunds, balances, now)
                # If it has had to wait, they have been waived.
                due = debits if self._writing is writing else []
                amounts = ledger.debit(db, due, balances, now)
                if used:  # after the payments, since only tokens can be left owing
                    write_usage(db, self._writer, batch, now)
                return amounts, balances, ledger.read_tenants(db) if used else []

        amounts, balances, tenants = await self._run(write)
        del self._refunds[: len(refunds)]
        self._unconfirmed_usage = UsageBatch(0)
        for name, balance in balances.items():
            self.account(name).set_balance(balance)
        for tenant in (x for x in tenants if x.name in used):
            account = self.account(tenant.name)
            account.tenant = tenant
            account.unwritten_tokens -= used[tenant.name].tokens
            account.unwritten_cost -= used[tenant.name].cost
            self.touch(account)
        for (debit, paid), amount in zip(self._writing, amounts, strict=False):  # unless waived
            self._settle(debit, paid, amount)
        self._writing = []

    def _refresh(self) -> tuple[list[Tenant], PriceList]:
        with self._database.transaction() as db:
            ledger.renew_periods(db, time.time())
            return ledger.read_tenants(db), read_prices(db)

    def _adopt(self, tenants: list[Tenant], prices: PriceList) -> None:
        self.accounts, self.prices = self.accounts or {}, prices
        for tenant in tenants:
            if tenant.name not in self.accounts:
                self.accounts[tenant.name] = Account(tenant)
            self.accounts[tenant.name].tenant = tenant
        self._by_key = {
            key.digest: self.accounts[tenant.name]
            for tenant in tenants
            for key in tenant.keys
            if not key.revoked
        }

    def _lose(self, cause: str) -> None:
        if not self.away:
            effect = "nobody is let in" if self.accounts is None else "bids are not taken"
            logger.warning("the ledger is away, so %s: %s", effect, cause)
        self.away = True
        self._refunds += [debit for debit, _ in self._writing]
        self._debits += self._writing
        self._writing = []
        self._waive()

    def _waive(self) -> None:
        for debit, paid in self._debits:
            self._settle(debit, paid, None)
        self._debits = []

    def _settle(self, debit: Debit, paid: Paid, amount: int | None) -> None:
        (account := self.account(debit.tenant)).owed -= debit.amount
        self.touch(account)
        paid.set_result(amount)

    async def _run(self, blocking: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, blocking)
