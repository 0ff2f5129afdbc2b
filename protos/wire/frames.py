"""The messages between a router and a worker, and their msgpack form.

A router opens with Hello and the worker answers Welcome. Then Work goes one way and Step the other:
one frame an engine step at most, whatever the number of requests. Empty ones are the heartbeat.

A router opens to another router in the same way, and then sends it Presence.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from types import NoneType
from typing import Any, Literal, NamedTuple

import msgpack

from volery.protos.api.errors import (
    BUSY,
    UNAVAILABLE,
    Exhausted,
    InvalidRequest,
    Unavailable,
    failure,
    first_line,
)
from volery.protos.api.outputs import Output
from volery.protos.api.request import Adapter, KvPeer, Precedence, ReplyForm, Request
from volery.protos.api.sampling import ModelLimits, SamplingParams, check_params
from volery.protos.pipeline.messages import PipelineState
from volery.protos.wire.logprobs import pack_logprobs

VERSION = 14
UPLOAD_PIECE_BYTES = 4 << 20


class Endpoint(NamedTuple):
    """How to reach a worker or a router. It travels through Ray, whose own token guards it."""

    id: str
    host: str
    port: int
    secret: str


class Place(IntEnum):
    """Where KV may be, the nearest first."""

    DEVICE = 0
    HOST = 1
    DISK = 2
    PEER = 3


CACHES = Place.DEVICE, Place.HOST, Place.DISK  # a worker's own
SOURCES = Place.HOST, Place.DISK, Place.PEER  # of a load


class Bequest(NamedTuple):
    """A worker leaves, and each of so many `heirs` takes over a share of its tiers."""

    peer: KvPeer
    heir: int
    heirs: int


class Run(NamedTuple):
    """A pipeline request. Its reply holds outputs, timings, catalogue versions, tokens, and how
    many seconds ago each node ended."""

    id: str
    pipeline: str
    inputs: dict[str, Any]
    ordered: bool = False  # these two are as in Request
    precedence: Precedence = Precedence()


UpdateAction = Literal["upload", "stage", "commit", "discard", "adapter"]


class UpdateCall(NamedTuple):
    """One step in changing a worker's pipelines. A router makes one change at a time.

    upload   (name, piece, whole size). A whole file in one frame would hold up both event loops.
    stage    a Patch. The worker makes all that the change needs, and uses none of it yet.
    commit   It swaps that in, and replies with the state of each of its pipelines.
    discard  It forgets what was uploaded or staged.
    adapter  (source). Apart from the rest: it reads and checks that adapter, and gives an Adapter.
    """

    id: str
    action: UpdateAction
    arguments: Sequence[Any] = ()


class Reply(NamedTuple):
    id: str
    value: Any
    error: str | None = None
    field: str | None = None  # set if the error is the caller's

    @classmethod
    def failure(cls, call_id: str, error: Exception) -> "Reply":
        if isinstance(error, InvalidRequest):
            return cls(call_id, None, error.problem, error.field)
        if isinstance(error, Exhausted):
            return cls(call_id, None, error.cause, BUSY)
        if isinstance(error, Unavailable):
            return cls(call_id, None, first_line(error), UNAVAILABLE)
        return cls(call_id, None, first_line(error))

    def as_output(self) -> Output:
        return Output(self.id, error=self.error, error_field=self.field)

    def unwrap(self) -> Any:
        if self.error is None:
            return self.value
        raise failure(self.error, self.field)


class Load(NamedTuple):
    """A worker's state after a step. Each choice of a request counts as one."""

    running: int = 0
    waiting: int = 0
    kv_blocks_in_use: int = 0  # held by live requests
    kv_blocks_cached: int = 0  # held by nobody, kept for their prefix
    preemptions: int = 0  # since the start
    pipeline_requests: int = 0  # running or waiting
    tip_tokens: int = 0
    stop_share: float = 0
    tokens_per_s: float = 0  # in large steps; 0 until there have been some
    prefilled_tokens: int = 0  # computed so far, of the prompt that is part done
    contested_share: int = 0  # the most sequences of one owner, while others wait at a full batch
    stalled_sequences: int = 0  # that wait outside the engine, for grammars or adapters
    stalled_tokens: int = 0  # of their prompts
    adapters: Sequence[str] = ()  # the digests of those on the device
    draft_tokens: int = 0  # this and the next are since the start
    accepted_draft_tokens: int = 0
    # With tiers, these have an entry for each of SOURCES.
    loaded_tokens: Sequence[int] = ()  # since the start
    source_costs: Sequence[float] = ()  # the time to load a token, over the time to compute it
    steps: int = 0  # of the engine, since the start
    computed_tokens: int = 0  # in those


class Booked(NamedTuple):
    """What routers have placed on a worker, and has not ended."""

    tokens: int = 0  # the work that it still needs
    in_flight: int = 0  # choices and pipeline requests
    queued: int = 0  # requests that still wait in the routers


class CacheChanges(NamedTuple):
    """Block hashes, as packed 64-bit integers. No hash is both stored and evicted."""

    serial: int  # counts a worker's changes, so that a gap shows
    stored: bytes
    evicted: bytes = b""
    whole: bool = False  # a snapshot: `stored` is all that the worker has there
    place: int = Place.DEVICE


class Hello(NamedTuple):
    version: int
    secret: str


class Welcome(NamedTuple):
    limits: ModelLimits  # its kv_tokens is 0 if the worker runs pipelines only
    pipelines: dict[str, PipelineState]
    block_size: int
    step_tokens: int
    resume_blocks: int = 0  # see block_hash.resumable_depth
    peer: KvPeer | None = None  # if it has tiers
    batching: str = ""  # this and the rest are only shown
    pid: int = 0
    device: str = ""
    kernels: str = ""
    host_kv_tokens: int = 0
    disk_kv_tokens: int = 0


class Work(NamedTuple):
    """The cancellations apply last."""

    requests: Sequence[Request] = ()
    cancelled: Sequence[str] = ()
    runs: Sequence[Run] = ()
    updates: Sequence[UpdateCall] = ()
    wants_snapshot: bool = False
    booked: Booked = Booked()  # by this router
    bequests: Sequence[Bequest] = ()


class Tokens(NamedTuple):
    """Most outputs are just one more token of a first choice. As columns, these cost the router no
    object each."""

    request_ids: Sequence[str] = ()
    token_ids: Sequence[int] = ()
    texts: Sequence[str] = ()

    @staticmethod
    def can_hold(x: Output) -> bool:
        more = x.index or x.finish_reason or x.logprobs or x.reasoning or x.error
        return len(x.token_ids) == 1 and not more

    @classmethod
    def of(cls, outputs: Sequence[Output]) -> "Tokens":
        token_ids = [x.token_ids[0] for x in outputs]
        return cls([x.request_id for x in outputs], token_ids, [x.text for x in outputs])


WorkerState = Literal["serving", "draining", "drained", "crashed"]  # it hangs up after the last two


class Step(NamedTuple):
    outputs: Sequence[Output]
    load: Load
    replies: Sequence[Reply] = ()
    cache: Sequence[CacheChanges] = ()
    tokens: Tokens = Tokens()
    state: WorkerState = "serving"
    pipelines: dict[str, PipelineState] | None = None  # with each heartbeat, and each change
    steps: int = 1  # that its tokens come from
    others: Booked | None = None  # by the other routers, if there are any


class TenantUse(NamedTuple):
    running: int = 0
    reserved: int = 0  # open bids and payments that are not yet committed, in micro-credits
    tokens: int = 0  # counted towards its rate since the last Presence
    requests: int = 0  # likewise
    held_tokens: int = 0  # of its quota, for its open requests
    held_cost: int = 0  # of its balance, for their tokens, in micro-credits
    unwritten_tokens: int = 0  # of requests that have ended, until the ledger has them
    unwritten_cost: int = 0


class Presence(NamedTuple):
    """A router, as it tells the others."""

    endpoint: Endpoint
    pid: int
    open_requests: dict[str, int]  # by model
    moves: int
    tenants: Mapping[str, TenantUse] = {}  # those with caps or bids, while they use it
    changed: str = ""  # in place of `tenants`: a question (see Peers), which the other replies to


Frame = Hello | Welcome | Work | Step | Presence | Reply


class BadFrame(ConnectionError):
    """The peer does not speak this protocol."""


def encode(frame: Frame) -> bytes:
    return msgpack.packb((type(frame).__name__, frame), default=_plain)


def decode(data: bytes) -> Frame:
    try:
        kind, fields = msgpack.unpackb(data, strict_map_key=False)
        return _DECODERS[kind](*fields)
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise BadFrame(f"malformed frame: {type(error).__name__}") from error


_ANY_VOCABULARY = 2**31
_REQUEST_TYPES = {
    "id": str,
    "prompt_ids": list,
    "namespace": bytes,
    "ordered": bool,
    "pinned_blocks": int,
    "tenant": str,
    "batch": str,
}
_PARAM_NAMES = [field.name for field in dataclasses.fields(SamplingParams)]
_OUTPUT_NAMES = [field.name for field in dataclasses.fields(Output)]


def _plain(value: Output | SamplingParams) -> list[Any]:
    if isinstance(value, Output) and (value.logprobs or value.prompt_logprobs):
        value = dataclasses.replace(
            value,
            logprobs=[],
            prompt_logprobs=[],
            packed_logprobs=pack_logprobs(value.logprobs),
            packed_prompt_logprobs=pack_logprobs(value.prompt_logprobs),
        )
    names = _OUTPUT_NAMES if isinstance(value, Output) else _PARAM_NAMES
    return [getattr(value, name) for name in names]


def _request(id: str, prompt_ids: list[int], params: list[Any], *rest: Any) -> Request:
    named = dict(zip(_PARAM_NAMES, params, strict=True))
    request = Request(id, prompt_ids, SamplingParams(**named), *rest)
    for name, kind in _REQUEST_TYPES.items():
        _expect(getattr(request, name), kind)
    for tokens in _expect(request.resumed, list, tuple):
        _expect(tokens, list, NoneType)
    check_params(request.params, _ANY_VOCABULARY)  # the engine checks the ids against its own
    if len(request.resumed) not in (0, request.params.n) or not request.unfinished():
        raise ValueError("resumed")
    return request._replace(
        form=None if request.form is None else ReplyForm(*request.form),
        precedence=_precedence(*request.precedence),
        adapter=request.adapter and Adapter(*(_expect(x, str) for x in request.adapter)),
        peer=request.peer and _peer(*request.peer),
    )


def _run(id: str, pipeline: str, inputs: dict[str, Any], ordered: bool, precedence: Any) -> Run:
    named = _expect(id, str), _expect(pipeline, str), _expect(inputs, dict)
    return Run(*named, ordered, _precedence(*precedence))


def _precedence(router: str, bid: int, round: int) -> Precedence:
    return Precedence(_expect(router, str), _expect(bid, int), _expect(round, int))


def _peer(host: str, port: int, secret: str, blocks: int) -> KvPeer:
    return KvPeer(
        _expect(host, str), _expect(port, int), _expect(secret, str), _expect(blocks, int)
    )


def _expect(value: Any, *kinds: type) -> Any:
    """A value of another type could get as far as the engine's thread, and end it."""
    if type(value) not in kinds:
        raise TypeError(type(value))
    return value


def _welcome(limits: list[int], pipelines: dict[str, Any], *rest: Any) -> Welcome:
    welcome = Welcome(ModelLimits(*limits), _pipeline_states(pipelines), *rest)
    return welcome._replace(peer=welcome.peer and _peer(*welcome.peer))


def _pipeline_states(pipelines: dict[str, Any]) -> dict[str, PipelineState]:
    return {name: PipelineState.of(*fields) for name, fields in pipelines.items()}


def _work(
    requests: list[Any],
    cancelled: list[str],
    runs: list[Any],
    calls: list[Any],
    snapshot: bool,
    booked: list[int],
    bequests: list[Any],
) -> Work:
    return Work(
        [_request(*fields) for fields in requests],
        [_expect(request_id, str) for request_id in cancelled],
        [_run(*fields) for fields in runs],
        list(map(UpdateCall._make, calls)),
        snapshot,
        Booked(*(_expect(x, int) for x in booked)),
        [Bequest(_peer(*peer), _expect(i, int), _expect(n, int)) for peer, i, n in bequests],
    )


def _step(
    outputs: list[Any],
    load: list[Any],
    replies: list[Any],
    cache: Any,
    tokens: Any,
    state: Any,
    pipelines: Any,
    steps: int,
    others: Any,
) -> Step:
    lists = [Output(*fields) for fields in outputs], Load(*load), list(map(Reply._make, replies))
    return Step(
        *lists,
        list(map(CacheChanges._make, cache)),
        Tokens(*tokens),
        state,
        pipelines and _pipeline_states(pipelines),
        steps,
        others and Booked(*others),
    )


def _presence(*fields: Any) -> Presence:
    told = Presence(*fields)
    tenants = {name: TenantUse(*x) for name, x in told.tenants.items()}
    return told._replace(endpoint=Endpoint(*told.endpoint), tenants=tenants)


_DECODERS: dict[str, Callable[..., Frame]] = {
    "Hello": Hello,
    "Welcome": _welcome,
    "Work": _work,
    "Step": _step,
    "Presence": _presence,
    "Reply": Reply,
}
