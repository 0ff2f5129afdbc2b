"""The volery.v1.Admin service: a thin translation onto the ledger."""

import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from google.protobuf.message import Message
from sqlalchemy import Connection

from volery.protos import admin_pb2 as pb
from volery.protos.api.errors import InvalidRequest, NotFound
from volery.router.accounts import ledger, prices
from volery.router.accounts.billing import MAX_LABEL_CHARACTERS
from volery.router.accounts.records import Terms, new_key
from volery.router.accounts.statements import statement, tenant_to_proto
from volery.router.api.grpc.calls import Context, as_status, bearer_key
from volery.router.core import Router


class AdminService:
    def __init__(self, router: Router) -> None:
        self._bank, self._peers, self._models = router.bank, router.peers, router.models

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
                await context.write(tenant_to_proto(tenant))

    async def Statement(self, request: pb.StatementRequest, context: Context) -> None:
        span = request.since, request.until if request.HasField("until") else math.inf
        async with as_status(context):
            async for page in statement(self._bank, bearer_key(context), request.name, *span):
                await context.write(page)

    async def SetPrice(self, request: pb.SetPriceRequest, context: Context) -> pb.Prices:
        amounts = _given(request.price)
        model, pipeline = self._billed_as(amounts.pop("model", "")), amounts.pop("pipeline", "")
        async with self._as_admin(context):
            if not request.force:
                self._check_served(model, pipeline)
        await self._commit(context, lambda db: prices.set_price(db, model, pipeline, amounts))
        return self._prices()

    async def RemovePrice(self, request: pb.RemovePriceRequest, context: Context) -> pb.Prices:
        model, pipeline = request.model, request.pipeline
        if (model, pipeline) not in self._bank.prices:  # as one set by force may be, under an alias
            model = self._billed_as(model)
        await self._commit(context, lambda db: prices.remove_price(db, model, pipeline))
        return self._prices()

    async def ListPrices(self, request: pb.ListPricesRequest, context: Context) -> pb.Prices:
        async with as_status(context):
            self._bank.authenticate_anyone(bearer_key(context))
        return self._prices()

    def _prices(self) -> pb.Prices:
        return pb.Prices(
            prices=[
                pb.Price(model=model, pipeline=pipeline, **price._asdict())
                for (model, pipeline), price in sorted(self._bank.prices.items())
            ]
        )

    def _billed_as(self, name: str) -> str:
        """A model's first name, for any of its names."""
        return model.name if (model := self._models.by_name.get(name)) else name

    def _check_served(self, model: str, pipeline: str) -> None:
        """A misspelt name would leave the real one free."""
        try:
            served = self._models.find(model)
            if pipeline:
                self._models.pipeline(pipeline)
            if model and pipeline and (served.name != model or pipeline not in served.pipelines):
                raise NotFound(f"pipeline: {model} has none called {pipeline}")
        except NotFound as error:
            raise NotFound(f"{error} (`force` sets its price all the same)") from None

    async def _change(
        self, context: Context, name: str, action: Callable[[Connection], None], secret: str = ""
    ) -> pb.Tenant:
        await self._commit(context, action)
        return tenant_to_proto(self._bank.account(name).tenant, secret)

    async def _commit(self, context: Context, action: Callable[[Connection], None]) -> None:
        async with self._as_admin(context):
            await self._bank.administer(action)
        await self._peers.announce("tenants")

    @asynccontextmanager
    async def _as_admin(self, context: Context) -> AsyncIterator[None]:
        async with as_status(context):
            self._bank.authenticate_admin(bearer_key(context))
            yield


def _given(message: Message) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
