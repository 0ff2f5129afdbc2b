"""The volery.v1.Volery service: a thin translation onto the router."""

import time
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from functools import partial

import grpc

from volery.common.text.chats import Chat, check_messages
from volery.protos import volery_pb2 as pb
from volery.protos.api.convert import add_choice, add_logprobs, params_from_proto
from volery.protos.api.errors import InvalidRequest, TooSlow
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import SamplingParams
from volery.protos.pipeline.values import value_from_proto, value_to_proto
from volery.router.accounts.billing import Caller
from volery.router.api.grpc.calls import Context, as_status, bearer_key
from volery.router.core import Generation, Prompt, Router
from volery.router.limits.buffers import SMALL_BYTES, WHOLE_REQUEST_S
from volery.router.observability.status import status_of

MAX_CATALOGUE_BYTES = 512 << 20


class VoleryService:
    """grpc.aio cancels a handler when its client hangs up or its deadline passes."""

    def __init__(self, router: Router) -> None:
        self._router, self._buffers = router, router.buffers

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> bytes:
        async with self._start(request, context, streaming=False) as generation:
            (piece,) = [piece async for piece in generation.pieces()]
            reply = await self._reply(request, generation, *piece)
        if len(reply) > SMALL_BYTES:
            unread = self._buffers.held.keep(generation.billing.tenant, len(reply))
            context.add_done_callback(lambda _: unread.close())  # type: ignore[arg-type]
        return reply

    async def GenerateStream(self, request: pb.GenerateRequest, context: Context) -> None:
        async with self._start(request, context, streaming=True) as generation:
            async for piece in generation.pieces():
                if len(reply := await self._reply(request, generation, *piece)) <= SMALL_BYTES:
                    await context.write(reply)
                    continue
                with self._buffers.held.keep(generation.billing.tenant, len(reply)):
                    await context.write(reply)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.StatusResponse:
        async with as_status(context):
            self._router.bank.authenticate_anyone(bearer_key(context))
        return status_of(self._router)

    async def Run(self, request: pb.RunRequest, context: Context) -> pb.RunResponse:
        async with as_status(context):
            size, caller = request.ByteSize(), _caller(request, context)
            inputs = await self._buffers.offload.run(size, partial(_inputs, request))
            result = await self._router.run(request.pipeline, inputs, caller, size)
        return pb.RunResponse(
            outputs=[pb.Output(name=name, value=value_to_proto(x)) for name, x in result.items()],
            timings=[pb.Timing(node=node, seconds=x) for node, x in result.timings.items()],
            catalogues=result.catalogues,
            worker=result.worker,
            tokens=result.tokens,
            charge=vars(result.charge) if result.charge else None,
        )

    async def ReplaceCatalogue(
        self, parts: AsyncIterator[pb.ReplaceCatalogueRequest], context: Context
    ) -> pb.Catalogue:
        async with as_status(context):
            if not self._router.bank.open_to_all:  # the catalogue is every tenant's
                self._router.bank.authenticate_admin(bearer_key(context))
        content = bytearray()
        with ExitStack() as held:
            async with as_status(context):
                try:
                    first = await self._receive_file(parts, content, context, held)
                    name, state = await self._router.model().replace_catalogue(
                        first.pipeline, first.catalogue, first.file_name[-255:], content
                    )
                except Exception:
                    content.clear()  # the error's traceback would keep it
                    raise
        return pb.Catalogue(name=name, version=state.version, items=state.items)

    async def _receive_file(
        self,
        parts: AsyncIterator[pb.ReplaceCatalogueRequest],
        content: bytearray,
        context: Context,
        held: ExitStack,
    ) -> pb.ReplaceCatalogueRequest:
        """Fills `content`, and returns the first part."""
        first, size, counted = None, 0, 0
        deadline = time.monotonic() + WHOLE_REQUEST_S
        async for part in parts:
            first = first or part
            size += len(piece := part.content)
            if max(size, first.size) > MAX_CATALOGUE_BYTES:
                details = f"content: is over {MAX_CATALOGUE_BYTES >> 20} MiB"
                await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, details)
            if size > first.size:
                break
            if time.monotonic() > deadline:
                raise TooSlow(f"the catalogue did not arrive within {WHOLE_REQUEST_S:g} s")
            if size > counted + SMALL_BYTES:
                held.enter_context(self._buffers.held.holding("", size - counted))
                counted = size
            content += piece
        first = first or pb.ReplaceCatalogueRequest()
        if first.size != size:  # a client that is cut off looks like one that is done
            raise InvalidRequest("size", f"is {first.size}, and {size} bytes came")
        return first

    @asynccontextmanager
    async def _start(
        self, request: pb.GenerateRequest, context: Context, streaming: bool
    ) -> AsyncIterator[Generation]:
        async with as_status(context):
            model = self._router.model(request.model)
            prompt, params = await self._buffers.offload.run(
                request.ByteSize(), partial(_asked, request)
            )
            if params.logprobs is not None or params.prompt_logprobs is not None:
                self._buffers.held.check(self._router.tenant(bearer_key(context)), SMALL_BYTES)
            async with self._router.generate(
                model,
                prompt,
                params,
                _caller(request, context),
                streaming=streaming,
                cache_salt=request.cache_salt,
            ) as generation:
                yield generation

    async def _reply(
        self,
        request: pb.GenerateRequest,
        generation: Generation,
        outputs: list[Output],
        charge: Charge | None,
    ) -> bytes:
        reply = pb.GenerateResponse(
            request_id=request.request_id or generation.id,
            model=self._router.model(request.model).name,
            worker=generation.worker,
            prompt_tokens=len(generation.prompt_ids),
            cached_tokens=generation.outputs.cached_tokens,
            charge=vars(charge) if charge else None,
        )
        size = sum(x.size for x in outputs)
        return await self._buffers.offload.run(size, partial(_with_outputs, reply, outputs))


def _with_outputs(reply: pb.GenerateResponse, outputs: list[Output]) -> bytes:
    for output in outputs:
        add_choice(reply, output)
    add_logprobs(reply.prompt_logprobs, outputs[0].packed_prompt_logprobs)
    return reply.SerializeToString()


def _inputs(request: pb.RunRequest) -> dict[str, object]:
    return {name: value_from_proto(value) for name, value in request.inputs.items()}


def _asked(request: pb.GenerateRequest) -> tuple[Prompt, SamplingParams]:
    return _prompt(request), params_from_proto(request.params)


def _caller(request: pb.GenerateRequest | pb.RunRequest, context: Context) -> Caller:
    bid = request.bid if request.HasField("bid") else None
    value = request.value if request.HasField("value") else None
    return Caller(bearer_key(context), bid, value, request.request_id, request.idempotency_key)


def _prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "token_ids":
            return request.token_ids.ids
        case "chat":
            check_messages(request.chat.messages)
            return Chat([{"role": m.role, "content": m.content} for m in request.chat.messages])
    return request.text
