"""Sends rows over HTTP, and tells a row's own failure from the cluster's.

The first is the row's result. The second is retried, and then stops the run with the row still to
do, so that an outage or a wrong key spoils no result.
"""

import asyncio
import random
import socket
import ssl
import time
import urllib.request
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
import orjson

from volery.client.proxies import is_local
from volery.cluster.batch.results import Reply
from volery.cluster.batch.rows import Fault
from volery.protos.api.errors import SetupError, first_line

LONGEST_RETRY_AFTER_S = 3600
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0
_CONNECT_S = _KEEP_ALIVE_S = 30
_TOO_LARGE, _BUSY = 413, 429
_AWAY = 408, 502, 503, 504
_NOT_LET_IN = 401, 402, 403, 407
# With no Retry-After, no wait helps. /v1/messages has only the second code, for any 429.
_USED_UP = "insufficient_quota", "rate_limit_error"


class Endpoint(NamedTuple):
    url: str  # to which a row's own is added
    api_key: str | None = None
    tls: ssl.SSLContext | None = None


class Sender:
    """Make it on the event loop, and close it."""

    def __init__(
        self, endpoint: Endpoint, retry_s: float, on_retry: Callable[[str], object]
    ) -> None:
        self._url, self._retry_s, self._on_retry = endpoint.url, retry_s, on_retry
        self._answered_at = 0.0  # when any row last got its result
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, ssl=endpoint.tls or True, socket_factory=_probing_socket
            ),
            headers={"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {},
            proxy=_proxy_for(endpoint.url),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_S),  # a row may wait for hours
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def check(self) -> None:
        """A wrong address or key is reported at once."""
        try:
            async with asyncio.timeout(_CONNECT_S):
                reply, _ = await self._call("GET", "/v1/models")
        except (aiohttp.ClientError, TimeoutError) as error:
            problem = f"no cluster answers HTTP at {self._url}: {first_line(error)}"
            raise SetupError(problem) from error
        if reply.fault and reply.status not in (_BUSY, *_AWAY):
            raise SetupError(f"{self._url}/v1/models: {reply.fault.message}")

    async def send(self, url: str, body: bytes, request_id: str, idempotency_key: str) -> Reply:
        """Raises SetupError if the run cannot go on."""
        headers = {
            "Content-Type": "application/json",
            "X-Request-Id": request_id,
            "Idempotency-Key": idempotency_key,
        }
        pause_s, away_since = _FIRST_PAUSE_S, None
        while True:
            try:
                reply, wait_s = await self._call("POST", url, data=body, headers=headers)
            except (aiohttp.ClientError, TimeoutError) as error:
                cause, is_busy, wait_s = first_line(error), False, 0
            else:
                if not reply.fault or _is_the_rows_own(reply):
                    self._answered_at = time.monotonic()
                    return reply
                cause, is_busy = reply.fault.message, reply.status == _BUSY
            now = time.monotonic()
            away_since = None if is_busy else away_since or now
            if away_since and now >= max(away_since, self._answered_at) + self._retry_s:
                raise SetupError(f"{self._url} gave no result for {self._retry_s:g} s: {cause}")
            if wait_s > LONGEST_RETRY_AFTER_S:
                raise SetupError(f"{self._url} asks for a wait of {wait_s:,} s: {cause}")
            self._on_retry(cause)
            await asyncio.sleep(wait_s + pause_s * random.uniform(0.5, 1))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)

    async def _call(self, method: str, url: str, **options: Any) -> tuple[Reply, int]:
        """The reply, and its Retry-After."""
        call = self._session.request(method, self._url + url, allow_redirects=False, **options)
        async with call as response:
            status, data = response.status, await response.read()
        try:
            body = orjson.loads(data)
        except orjson.JSONDecodeError:
            body = None
        fault = _fault(status, body) if status != 200 else None
        if fault and status in _NOT_LET_IN:
            raise SetupError(f"{self._url} refuses the key: {fault.message}")
        if status < 400 and (fault or body is None):
            raise SetupError(f"{self._url}{url} does not answer as a cluster does (HTTP {status})")
        wait = response.headers.get("Retry-After", "")
        if fault and fault.code in _USED_UP and not wait:
            raise SetupError(f"{self._url} refuses the tenant: {fault.message}")
        return Reply(status, body, fault), int(wait) if wait.isdecimal() else 0


def _is_the_rows_own(failure: Reply) -> bool:
    """An error that is not JSON comes from a proxy."""
    if failure.body is None:
        return failure.status == _TOO_LARGE
    return failure.status not in (_BUSY, *_AWAY)


def _fault(status: int, body: object) -> Fault:
    match body:
        case {"error": {"message": str(message), **rest}}:
            return Fault(str(rest.get("code") or rest.get("type") or status), message)
    return Fault(str(status), f"HTTP {status}")


def _proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), urllib.request.getproxies()
    if is_local(url) or urllib.request.proxy_bypass(parts.netloc):
        return None
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _probing_socket(address: tuple[Any, ...]) -> socket.socket:
    """With no deadline on a row, only TCP's probes can tell that the router's machine is gone."""
    connection = socket.socket(*address[:3])
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPINTVL"):
        if option := getattr(socket, name, None):
            connection.setsockopt(socket.IPPROTO_TCP, option, _KEEP_ALIVE_S)
    return connection
