"""The volery.v1.Volery service: a thin translation onto the router."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial

from volery.common.text.chats import Chat, check_messages
from volery.protos import volery_pb2 as pb
from volery.protos.api.convert import params_from_proto
from volery.protos.api.errors import NotFound
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Output
from volery.protos.api.sampling import SamplingParams
from volery.protos.pipeline.values import value_from_proto, value_to_proto
from volery.router.accounts.billing import Caller
from volery.router.accounts.records import key_of
from volery.router.api.grpc.calls import Context, as_status, bearer_key, metadata
from volery.router.api.grpc.choices import serialise_reply
from volery.router.api.grpc.updates import UpdateMethods
from volery.router.core import Generation, Prompt
from volery.router.limits.buffers import SMALL_BYTES
from volery.router.observability.status import status_of
from volery.router.served_model import ServedModel


class VoleryService(UpdateMethods):
    """grpc.aio cancels a handler when its client hangs up or its deadline passes."""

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
            model, spec = self._router.pipeline(request.pipeline, caller)
            result = await self._router.run(model, spec, inputs, caller, size)
        return pb.RunResponse(
            outputs=[pb.Output(name=name, value=value_to_proto(x)) for name, x in result.items()],
            timings=[pb.Timing(node=node, seconds=x) for node, x in result.timings.items()],
            catalogues=result.catalogues,
            worker=result.worker,
            tokens=result.tokens,
            charge=vars(result.charge) if result.charge else None,
        )

    @asynccontextmanager
    async def _start(
        self, request: pb.GenerateRequest, context: Context, streaming: bool
    ) -> AsyncIterator[Generation]:
        async with as_status(context):
            with self._names_need_a_key(context):
                model = self._router.models.find(request.model)
            prompt, params, resumed = await self._buffers.offload.run(
                request.ByteSize(), partial(_asked, request, model)
            )
            if params.logprobs is not None or params.prompt_logprobs is not None:
                self._buffers.held.check(self._router.tenant(bearer_key(context)), SMALL_BYTES)
            async with self._router.generate(
                request.model,
                prompt,
                params,
                _caller(request, context),
                streaming=streaming,
                cache_salt=request.cache_salt,
                resumed=resumed,
            ) as generation:
                yield generation

    @contextmanager
    def _names_need_a_key(self, context: Context) -> Iterator[None]:
        """An unknown name's error lists the known ones."""
        try:
            yield
        except NotFound:
            self._router.tenant(bearer_key(context))
            raise

    async def _reply(
        self,
        request: pb.GenerateRequest,
        generation: Generation,
        outputs: list[Output],
        charge: Charge | None,
    ) -> bytes:
        head = pb.GenerateResponse(
            request_id=request.request_id or generation.id,
            model=generation.model,
            worker=generation.worker,
            prompt_tokens=len(generation.prompt_ids),
            cached_tokens=generation.outputs.cached_tokens,
            charge=vars(charge) if charge else None,
            resumable=True,
        )
        size = sum(x.size for x in outputs)
        return await self._buffers.offload.run(size, partial(serialise_reply, head, outputs))


def _inputs(request: pb.RunRequest) -> dict[str, object]:
    return {name: value_from_proto(value) for name, value in request.inputs.items()}


def _asked(
    request: pb.GenerateRequest, model: ServedModel
) -> tuple[Prompt, SamplingParams, list[list[int] | None]]:
    resumed = [None if x.ended else list(x.token_ids) for x in request.resumed]
    return _prompt(request), params_from_proto(request.params, **model.sampling_defaults), resumed


def _caller(request: pb.GenerateRequest | pb.RunRequest, context: Context) -> Caller:
    bid = request.bid if request.HasField("bid") else None
    value = request.value if request.HasField("value") else None
    labels = request.request_id, request.idempotency_key
    headers = metadata(context)
    return Caller(
        key_of(headers.get("authorization", "")),
        bid,
        value,
        *labels,
        retry=request.retry,
        traceparent=headers.get("traceparent", ""),
        tracestate=headers.get("tracestate", ""),
    )


def _prompt(request: pb.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "token_ids":
            return request.token_ids.ids
        case "chat":
            check_messages(request.chat.messages)
            return Chat([{"role": m.role, "content": m.content} for m in request.chat.messages])
    return request.text
