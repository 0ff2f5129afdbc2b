"""Builds what both clients send."""

import itertools
import json
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

import grpc

from volery.client.errors import VoleryError
from volery.protos import volery_pb2 as pb
from volery.protos.pipeline.values import value_to_proto

_OFFER = "bid", "value", "request_id", "idempotency_key"
_PIECE_BYTES = 1 << 20

Prompt = str | Iterable[int]
Messages = Iterable[Mapping[str, str]]


class Options(TypedDict, total=False):
    """A generation's keyword arguments. None means the default; volery.proto describes each."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    n: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    json_schema: str | Mapping[str, Any] | None
    json_object: bool | None
    regex: str | None
    choice: Sequence[str] | None
    skip_special_tokens: bool | None
    model: str | None
    request_id: str | None
    cache_salt: str | None
    bid: float | None
    value: float | None
    idempotency_key: str | None
    timeout: float | None  # seconds for the whole call


def metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    api_key = api_key and api_key.strip()
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise VoleryError(grpc.StatusCode.UNAUTHENTICATED, "the API key is not printable ASCII")
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def prompt_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request = _request(options)
    if isinstance(prompt, str):
        _set(request, "prompt", prompt, text=prompt)
    elif isinstance(prompt, bytes):
        raise _invalid("prompt: is bytes; decode it to text")
    else:
        _set(request, "prompt", prompt, token_ids={"ids": prompt})
    return request


def chat_request(messages: Messages, options: Options) -> pb.GenerateRequest:
    request = _request(options)
    _set(request, "messages", messages, chat={"messages": messages})
    return request


def run_request(pipeline: str, inputs: Mapping[str, Any]) -> pb.RunRequest:
    """An input that is None is left to its default. The names in _OFFER are not inputs."""
    request = pb.RunRequest(pipeline=pipeline)
    for name, value in inputs.items():
        try:
            if name in _OFFER:
                request.MergeFrom(pb.RunRequest(**{name: value}))
            elif value is not None:
                request.inputs[name].CopyFrom(value_to_proto(value))
        except (TypeError, ValueError, OverflowError) as error:
            raise _invalid(f"{name}: cannot be {reprlib.repr(value)} ({error})") from None
    return request


def catalogue_pieces(
    pipeline: str, file: str | PathLike[str], catalogue: str | None
) -> Iterator[pb.ReplaceCatalogueRequest]:
    """The file is read at once, so that an OSError reaches the caller."""
    content = Path(file).read_bytes()
    first = pb.ReplaceCatalogueRequest(
        pipeline=pipeline, catalogue=catalogue, file_name=Path(file).name, size=len(content)
    )
    starts = range(0, len(content), _PIECE_BYTES)
    rest = (pb.ReplaceCatalogueRequest(content=content[at : at + _PIECE_BYTES]) for at in starts)
    return itertools.chain([first], rest)


def _request(options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if name in pb.GenerateRequest.DESCRIPTOR.fields_by_name:
            _set(request, name, value, **{name: value})
        elif name != "timeout":
            if name in ("stop", "choice") and isinstance(value, str):
                value = [value]
            elif name == "json_schema" and isinstance(value, Mapping):
                value = json.dumps(value)
            _set(request, name, value, params={name: value})
    return request


def _set(request: pb.GenerateRequest, name: str, value: object, /, **fields: Any) -> None:
    """A value that the message cannot hold is refused as the server would refuse it."""
    try:
        request.MergeFrom(pb.GenerateRequest(**fields))
    except (TypeError, ValueError) as error:
        raise _invalid(f"{name}: cannot be {reprlib.repr(value)} ({error})") from None


def _invalid(details: str) -> VoleryError:
    return VoleryError(grpc.StatusCode.INVALID_ARGUMENT, details)
