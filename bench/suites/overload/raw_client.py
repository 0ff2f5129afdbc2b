"""Sends any bytes to either API. Each call returns its refusal, or nothing if it was served."""

import contextlib
import http.client
import socket
from collections.abc import Iterable
from typing import Any

import grpc
import orjson

from volery.client.connection import open_channel
from volery.client.requests import metadata
from volery.protos import volery_pb2 as pb
from volery.protos.volery_pb2_grpc import VoleryStub

TIMEOUT_S = 600
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"


class RawClient:
    def __init__(self, address: str, http_port: int, keys: list[str]) -> None:
        """Each key is a tenant's, and the last is the admin's."""
        self.address, self.keys = address, keys
        self.http_port, self.grpc_port = http_port, int(address.rpartition(":")[2])
        self.channel = open_channel(address)

    def status(self) -> pb.StatusResponse:
        return VoleryStub(self.channel).Status(pb.StatusRequest(), metadata=self._metadata(0))

    def post(self, path: str, body: object, tenant: int = 0, /, **headers: str) -> str:
        request = self.request(path, body, tenant, **headers)
        with self.connect(self.http_port, request) as connection:
            return reply_on(connection)

    def request(self, path: str, body: object, tenant: int = 0, /, **headers: str) -> bytes:
        data = body if isinstance(body, bytes) else orjson.dumps(body)
        fields = {
            "host": "127.0.0.1",
            "authorization": f"Bearer {self.keys[tenant]}",
            "content-type": "application/json",
            "content-length": str(len(data)),
        } | {name.replace("_", "-"): value for name, value in headers.items()}
        lines = [f"POST {path} HTTP/1.1", *(f"{name}: {x}" for name, x in fields.items()), "", ""]
        return "\r\n".join(lines).encode() + data

    @staticmethod
    def connect(port: int, sent: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", port), TIMEOUT_S)
        with contextlib.suppress(ConnectionError):  # it may be refused before it is whole
            connection.sendall(sent)
        return connection

    def generate(self, **fields: Any) -> str:
        fields["params"] = {"max_tokens": 1} | fields.get("params", {})
        if not fields.keys() & {"token_ids", "chat"}:
            fields.setdefault("text", "hi")
        return self.call("Generate", [pb.GenerateRequest(**fields).SerializeToString()])

    def call(self, method: str, messages: Iterable[bytes], tenant: int = 0) -> str:
        return outcome_of(self.start(method, messages, tenant))

    def start(self, method: str, messages: Iterable[bytes], tenant: int = 0) -> Any:
        """On the wire, a call with one message each way is a stream too."""
        start: Any = self.channel.stream_stream(f"/volery.v1.Volery/{method}")
        return start(iter(messages), timeout=TIMEOUT_S, metadata=self._metadata(tenant))

    def _metadata(self, tenant: int) -> tuple[tuple[str, str], ...]:
        return metadata(self.keys[tenant])


def outcome_of(call: Any) -> str:
    try:
        for _ in call:
            pass
    except grpc.RpcError as error:
        return f"{error.code().name}: {error.details()}"
    return ""


def reply_on(connection: socket.socket) -> str:
    try:
        (reply := http.client.HTTPResponse(connection)).begin()
        if reply.status != 200:
            return f"{reply.status}: {orjson.loads(reply.read())['error']['message']}"
        while reply.read(1 << 20):
            pass
        if reply.length:
            raise http.client.IncompleteRead(b"")
    except (ConnectionError, http.client.IncompleteRead):
        return "closed"
    return ""
