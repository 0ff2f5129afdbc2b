"""The messages between a router and a worker, and their msgpack form. Internal.

A router opens with Hello and the worker answers Welcome. Then Work goes one way and Step the other:
one frame an engine step, whatever the number of requests. Empty ones are the heartbeat.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import msgpack

from volery.protos.outputs import Logprob, Output
from volery.protos.sampling import ModelLimits, SamplingParams

VERSION = 1


class Endpoint(NamedTuple):
    """How to reach a worker. It travels through Ray, whose own token guards it."""

    worker_id: str
    host: str
    port: int
    secret: str


class Request(NamedTuple):
    id: str
    prompt_ids: Sequence[int]
    params: SamplingParams
    namespace: bytes = b""  # see block_hash.cache_namespace


class Load(NamedTuple):
    """A worker's state after a step. Each choice of a request counts as one."""

    running: int = 0
    waiting: int = 0
    kv_blocks_in_use: int = 0  # held by live requests
    kv_blocks_cached: int = 0  # held by nobody, kept for their prefix
    preemptions: int = 0  # since the start


class Hello(NamedTuple):
    version: int
    secret: str


class Welcome(NamedTuple):
    pid: int
    device: str
    kernels: str
    block_size: int
    limits: ModelLimits


class Work(NamedTuple):
    """Requests start before the cancellations apply."""

    requests: Sequence[Request] = ()
    cancelled: Sequence[str] = ()


class Step(NamedTuple):
    outputs: Sequence[Output]
    load: Load


Frame = Hello | Welcome | Work | Step


class BadFrame(ConnectionError):
    """The peer does not speak this protocol."""


def encode(frame: Frame) -> bytes:
    return msgpack.packb((type(frame).__name__, frame), default=_plain)


def decode(data: bytes) -> Frame:
    try:
        kind, fields = msgpack.unpackb(data, strict_map_key=False)
        return _DECODERS[kind](*fields)
    except (ValueError, TypeError, KeyError) as error:
        raise BadFrame(f"malformed frame: {type(error).__name__}") from error


_PARAM_NAMES = [field.name for field in dataclasses.fields(SamplingParams)]
_OUTPUT_NAMES = [field.name for field in dataclasses.fields(Output)]


def _plain(value: Output | SamplingParams) -> list[Any]:
    names = _OUTPUT_NAMES if isinstance(value, Output) else _PARAM_NAMES
    return [getattr(value, name) for name in names]


def _request(id: str, prompt_ids: list[int], params: list[Any], namespace: bytes) -> Request:
    named = dict(zip(_PARAM_NAMES, params, strict=True))
    return Request(id, prompt_ids, SamplingParams(**named), namespace)


def _logprobs(entries: list[Any]) -> list[Logprob]:
    return [
        Logprob(token, value, text, tuple(_logprobs(top))) for token, value, text, top in entries
    ]


def _output(fields: list[Any]) -> Output:
    output = Output(*fields)
    if output.logprobs or output.prompt_logprobs:
        output.logprobs = _logprobs(output.logprobs)
        output.prompt_logprobs = _logprobs(output.prompt_logprobs)
    return output


_DECODERS: dict[str, Callable[..., Frame]] = {
    "Hello": Hello,
    "Welcome": lambda *fields: Welcome._make([*fields[:-1], ModelLimits(*fields[-1])]),
    "Work": lambda requests, cancelled: Work([_request(*r) for r in requests], cancelled),
    "Step": lambda outputs, load: Step([_output(o) for o in outputs], Load(*load)),
}
