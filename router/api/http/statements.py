"""A tenant's statement, as JSON or CSV. It is sent page by page, as the ledger is read."""

import math
from collections.abc import AsyncIterator
from functools import partial

import orjson
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from volery.common import statements
from volery.common.spreadsheets import csv_header, csv_rows
from volery.protos.admin_pb2 import StatementPage
from volery.protos.api.errors import InvalidRequest, did_you_mean
from volery.router.accounts.statements import statement
from volery.router.api.http.routes import GuardedRoute, api_key
from volery.router.core import Router

_PARAMETERS = "since", "until", "csv", "tenant"
_dumps = partial(orjson.dumps, default=float)


class _TenantOrAdminRoute(GuardedRoute):
    def admit(self, router: Router, key: str) -> str:
        router.bank.authenticate_anyone(key)
        return ""


def statement_routes(router: Router) -> APIRouter:
    api, offload = APIRouter(route_class=_TenantOrAdminRoute), router.buffers.offload

    @api.get("/v1/statement", name="statement")
    async def read_statement(
        request: Request, since: str = "", until: str = "", csv: str | None = None, tenant: str = ""
    ) -> Response:
        """That of the key's tenant, or with the admin key, of `tenant`. `since` and `until` are
        ISO 8601. `csv` asks for one table: `summary`, `usage` or `entries`."""
        if unknown := request.query_params.keys() - _PARAMETERS:
            name = min(unknown)[:100]
            raise InvalidRequest(name, f"is not a parameter{did_you_mean(name, _PARAMETERS)}")
        if csv is not None and csv not in statements.COLUMNS:
            raise InvalidRequest("csv", f"must be one of {', '.join(statements.COLUMNS)}")
        span = _time("since", since, 0), _time("until", until, math.inf)
        pages = statement(router.bank, api_key(request), tenant, *span)
        first, headers = await anext(pages), {"cache-control": "no-store"}
        if not csv:
            return StreamingResponse(as_json(first, pages), 200, headers, "application/json")
        headers["content-disposition"] = f'attachment; filename="{first.tenant.name}-{csv}.csv"'
        return StreamingResponse(as_csv(first, pages, csv), 200, headers, "text/csv")

    async def as_json(
        first: StatementPage, pages: AsyncIterator[StatementPage]
    ) -> AsyncIterator[bytes]:
        head = await offload.run(first.ByteSize(), lambda: _dumps(statements.overview(first)))
        yield head.removesuffix(b"}") + b',"entries":['
        comma = b""
        async for page in pages:
            yield comma + await offload.run(page.ByteSize(), partial(_json_entries, page))
            comma = b","
        yield b"]}"

    async def as_csv(
        first: StatementPage, pages: AsyncIterator[StatementPage], table: str
    ) -> AsyncIterator[str]:
        yield csv_header(statements.COLUMNS[table])
        if table != "entries":
            yield await offload.run(first.ByteSize(), partial(_csv_rows, first, table))
            return
        async for page in pages:
            yield await offload.run(page.ByteSize(), partial(_csv_rows, page, table))

    return api


def _json_entries(page: StatementPage) -> bytes:
    return b",".join(map(_dumps, statements.table(page, "entries")))


def _csv_rows(page: StatementPage, table: str) -> str:
    return csv_rows(statements.COLUMNS[table], statements.table(page, table))


def _time(name: str, text: str, default: float) -> float:
    try:
        return statements.parse_time(text) if text else default
    except ValueError as error:
        raise InvalidRequest(name, str(error)) from None
