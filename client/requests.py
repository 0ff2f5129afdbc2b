"""Builds what both clients send."""

import json
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import grpc

from volery.client.errors import VoleryError
from volery.protos import volery_pb2 as pb
from volery.protos.api.sampling import PARAMETERS
from volery.protos.pipeline.values import value_to_proto

_OF_THE_CALLER = "bid", "value", "request_id", "idempotency_key"

Prompt = str | Iterable[int]
Messages = Iterable[Mapping[str, str]]


# A generation's keyword arguments: the sampling parameters, and these. None means the default.
Options = Mapping[str, Any]
_OF_THE_REQUEST = "model", "cache_salt", *_OF_THE_CALLER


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
        raise invalid("prompt: is bytes; decode it to text")
    else:
        _set(request, "prompt", prompt, token_ids={"ids": prompt})
    return request


def chat_request(messages: Messages, options: Options) -> pb.GenerateRequest:
    request = _request(options)
    _set(request, "messages", messages, chat={"messages": messages})
    return request


def run_request(pipeline: str, inputs: Mapping[str, Any]) -> pb.RunRequest:
    """An input that is None is left to its default. The names in _OF_THE_CALLER are not inputs."""
    request = pb.RunRequest(pipeline=pipeline)
    for name, value in inputs.items():
        try:
            if name in _OF_THE_CALLER:
                request.MergeFrom(pb.RunRequest(**{name: value}))
            elif value is not None:
                request.inputs[name].CopyFrom(value_to_proto(value))
        except (TypeError, ValueError, OverflowError) as error:
            raise invalid(f"{name}: cannot be {reprlib.repr(value)} ({error})") from None
    return request


def _request(options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    for name, value in options.items():
        if name in _OF_THE_REQUEST:
            _set(request, name, value, **{name: value})
        elif name in PARAMETERS:
            if PARAMETERS[name].kind is Sequence and isinstance(value, str):
                value = [value]
            elif name == "json_schema" and isinstance(value, Mapping):
                value = json.dumps(value)
            _set(request, name, value, params={name: value})
        elif name != "timeout":
            raise TypeError(f"unknown option {name!r}")
    return request


def _set(request: pb.GenerateRequest, name: str, value: object, /, **fields: Any) -> None:
    """A value that the message cannot hold is refused as the server would refuse it."""
    try:
        request.MergeFrom(pb.GenerateRequest(**fields))
    except (TypeError, ValueError) as error:
        raise invalid(f"{name}: cannot be {reprlib.repr(value)} ({error})") from None


def invalid(details: str) -> VoleryError:
    return VoleryError(grpc.StatusCode.INVALID_ARGUMENT, details)
