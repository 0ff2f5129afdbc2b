"""The volery.v1.Admin service: a thin translation onto the ledger."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from typing import Any

from sqlalchemy import Connection

from volery.protos import admin_pb2 as pb
from volery.protos.api.errors import InvalidRequest
from volery.router.accounts import ledger
from volery.router.accounts.bank import Bank
from volery.router.accounts.billing import MAX_LABEL_CHARACTERS
from volery.router.accounts.records import Tenant, Terms, new_key
from volery.router.api.grpc.calls import Context, as_status, bearer_key
from volery.router.peers import Peers

PAGE_ENTRIES = 1000
_DAY_S = 86_400


class AdminService:
    def __init__(self, bank: Bank, peers: Peers) -> None:
        self._bank, self._peers = bank, peers

    async def AddTenant(self, request: pb.AddTenantRequest, context: Context) -> pb.Tenant:
        secret, key = new_key()

        def add(db: Connection) -> None:
            terms = Terms(**_given(request.terms))
            ledger.add_tenant(db, request.name, terms, request.balance, time.time())
            ledger.add_key(db, request.name, key)

        return await self._change(context, request.name, add, secret)

    async def SetTerms(self, request: pb.SetTermsRequest, context: Context) -> pb.Tenant:
        def change(db: Connection) -> None:
            ledger.change_terms(db, request.name, _given(request.terms), time.time())

        return await self._change(context, request.name, change)

    async def AddKey(self, request: pb.AddKeyRequest, context: Context) -> pb.Tenant:
        secret, key = new_key()
        add = partial(ledger.add_key, name=request.name, key=key)
        return await self._change(context, request.name, add, secret)

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.Tenant:
        revoke = partial(ledger.revoke, name=request.name, key_id=request.key_id)
        return await self._change(context, request.name, revoke)

    async def Credit(self, request: pb.CreditRequest, context: Context) -> pb.Tenant:
        def credit(db: Connection) -> None:
            if len(request.note) > MAX_LABEL_CHARACTERS:
                raise InvalidRequest("note", f"is over {MAX_LABEL_CHARACTERS} characters")
            ledger.credit(db, request.name, request.amount, request.note, time.time())

        return await self._change(context, request.name, credit)

    async def ListTenants(self, request: pb.ListTenantsRequest, context: Context) -> None:
        async with self._as_admin(context):
            for tenant in await self._bank.administer(ledger.read_tenants):
                await context.write(_tenant(tenant))

    async def Statement(self, request: pb.StatementRequest, context: Context) -> None:
        """Each page is a transaction of its own, so that a long statement holds up no charge."""
        name, since = request.name, request.since
        until = request.until if request.HasField("until") else math.inf
        async with self._as_admin(context):
            if not since <= until:
                raise InvalidRequest("since", "must be a time that is not after `until`")
            used = await self._bank.administer(partial(ledger.read_usage, name=name))
            days = [
                pb.DayUsage(day=day, model=model, **counts._asdict())
                for (_, model, day), counts in used.items()
                if since - _DAY_S
                < datetime.fromisoformat(day).replace(tzinfo=UTC).timestamp()
                < until
            ]
            await context.write(pb.StatementPage(usage=days))
            read = partial(
                ledger.read_entries, name=name, since=since, until=until, most=PAGE_ENTRIES
            )
            after = 0
            while entries := await self._bank.administer(partial(read, after=after)):
                after = entries[-1].id
                await context.write(
                    pb.StatementPage(entries=[pb.LedgerEntry(**x._asdict()) for x in entries])
                )

    async def _change(
        self, context: Context, name: str, action: Callable[[Connection], None], secret: str = ""
    ) -> pb.Tenant:
        async with self._as_admin(context):
            await self._bank.administer(action)
        await self._peers.announce("tenants")
        return _tenant(self._bank.account(name).tenant, secret)

    @asynccontextmanager
    async def _as_admin(self, context: Context) -> AsyncIterator[None]:
        async with as_status(context):
            self._bank.authenticate_admin(bearer_key(context))
            yield


def _given(terms: pb.Terms) -> dict[str, Any]:
    return {field.name: value for field, value in terms.ListFields()}


def _tenant(tenant: Tenant, secret: str = "") -> pb.Tenant:
    return pb.Tenant(
        name=tenant.name,
        terms=pb.Terms(**asdict(tenant.terms)),
        balance=tenant.balance,
        period_end=tenant.period_end if tenant.terms.budget else 0,
        keys=[pb.ApiKey(id=key.id, revoked=key.revoked) for key in tenant.keys],
        new_key=secret,
    )
