"""Builds what both clients send."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import grpc

from volery.client.errors import VoleryError
from volery.protos import volery_pb2 as pb

CHANNEL_OPTIONS = [("grpc.max_receive_message_length", -1)]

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
    model: str | None
    request_id: str | None
    timeout: float | None  # seconds for the whole call


def metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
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


def _request(options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise TypeError(f"unknown option {name!r}")
        if name in ("model", "request_id"):
            _set(request, name, value, **{name: value})
        elif name != "timeout":
            value = [value] if name == "stop" and isinstance(value, str) else value
            _set(request, name, value, params={name: value})
    return request


def _set(request: pb.GenerateRequest, name: str, value: object, **fields: Any) -> None:
    """A value that the message cannot hold is refused as the server would refuse it."""
    try:
        request.MergeFrom(pb.GenerateRequest(**fields))
    except (TypeError, ValueError) as error:
        raise _invalid(f"{name}: cannot be {reprlib.repr(value)} ({error})") from None


def _invalid(details: str) -> VoleryError:
    return VoleryError(grpc.StatusCode.INVALID_ARGUMENT, details)
