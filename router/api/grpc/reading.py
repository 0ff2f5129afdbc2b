"""Reads every gRPC message under the router's limits, where gRPC itself would wait for ever and
parse anything on the event loop."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, cast

import grpc
from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from volery.protos.api.errors import InvalidRequest, Unauthenticated, Unavailable
from volery.router.api.grpc.calls import Context, as_status, bearer_key
from volery.router.core import Router
from volery.router.limits.buffers import SMALL_BYTES
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.limits.tracebacks import drop_tracebacks

Handler = Any  # grpc.RpcMethodHandler


class GuardedReading(grpc.aio.ServerInterceptor):
    """Each method becomes one that reads a stream of bytes, which is the same on the wire."""

    def __init__(self, router: Router) -> None:
        self._router, self._buffers = router, router.buffers
        self._handlers: dict[str, Handler] = {}

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Handler]], details: grpc.HandlerCallDetails
    ) -> Handler:
        if details.method not in self._handlers:
            if not (handler := await continuation(details)):
                return None
            self._handlers[details.method] = self._guarded(details.method, handler)
        return self._handlers[details.method]

    def _guarded(self, path: str, handler: Handler) -> Handler:
        method = descriptor_pool.Default().FindMethodByName(path[1:].replace("/", "."))
        kind = message_factory.GetMessageClass(method.input_type)
        serve = handler.unary_unary or handler.unary_stream
        serve = serve or handler.stream_unary or handler.stream_stream

        async def each(context: Context) -> AsyncIterator[Message]:
            while True:
                with ExitStack() as lifetime:
                    if (message := await self._read(kind, context, lifetime)) is None:
                        return
                    yield message

        async def respond(context: Context) -> Any:
            with ExitStack() as lifetime:
                if handler.request_streaming:
                    answer = serve(each(context), context)
                elif (message := await self._read(kind, context, lifetime)) is not None:
                    answer = serve(message, context)
                else:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "no request was sent")
                if not isinstance(answer, AsyncIterator):
                    return await answer
                async for reply in answer:
                    await context.write(reply)
                return None

        async def guarded(_: object, context: Context) -> Any:
            try:
                return await respond(context)
            except grpc.aio.AbortError as abort:  # the context keeps it
                drop_tracebacks(abort)
                raise

        if handler.response_streaming:
            return grpc.stream_stream_rpc_method_handler(guarded, None, _serialised)
        return grpc.stream_unary_rpc_method_handler(guarded, None, _serialised)

    async def _read(
        self, kind: type[Message], context: Context, lifetime: ExitStack
    ) -> Message | None:
        """gRPC does not tell how much of a message has come, so a slow one counts as 32 MiB."""
        async with as_status(context):
            async with self._buffers.requests.waiting(unseen_bytes=MAX_REQUEST_BYTES):
                wire = await context.read()
            if not isinstance(wire, bytes):
                return None
            tenant = ""
            if len(wire) > SMALL_BYTES:
                with suppress(Unauthenticated, Unavailable):  # the method decides who may call it
                    tenant = self._router.tenant(bearer_key(context))
            try:
                return await self._buffers.parse(
                    len(wire),
                    lambda nodes: nodes.add_message(wire, cast(Descriptor, kind.DESCRIPTOR)),
                    lambda _: kind.FromString(wire),
                    tenant,
                    lifetime,
                )
            except DecodeError:
                raise InvalidRequest("request", f"is not a {kind.DESCRIPTOR.full_name}") from None


def _serialised(reply: Message | bytes) -> bytes:
    """A method that makes a large reply serialises it itself, off the event loop."""
    return reply if isinstance(reply, bytes) else reply.SerializeToString()
