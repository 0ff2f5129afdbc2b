"""Translates between the gRPC messages and the plain types used elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.api.outputs import FinishReason, Logprob, Output, unpack_logprobs
from volery.protos.api.sampling import PARAMETERS, SamplingParams

FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
_CONTAINERS: dict[type, type] = {Sequence: tuple, Mapping: dict}
_FINISH_CODES: dict[FinishReason | None, Any] = {v: k for k, v in FINISH_REASONS.items()}


def params_from_proto(message: pb.SamplingParams, **defaults: Any) -> SamplingParams:
    """Fields that are not set take these defaults, or else their own."""
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    for name, value in given.items():
        if plain := _CONTAINERS.get(PARAMETERS[name].kind):
            given[name] = plain(value)
    return SamplingParams(**defaults | given)


def add_choice(reply: pb.GenerateResponse, output: Output) -> None:
    choice = reply.choices.add(
        index=output.index,
        text=output.text,
        reasoning=output.reasoning,
        token_ids=output.token_ids,
        finish_reason=_FINISH_CODES.get(output.finish_reason),
    )
    add_logprobs(choice.logprobs, output.packed_logprobs)


def add_logprobs(entries: Any, packed: bytes) -> None:
    """To a repeated field, one at a time, so that no call of C holds the GIL for long."""
    for token_id, logprob, text, top in unpack_logprobs(packed):
        others = entries.add(token_id=token_id, logprob=logprob, text=text).top
        for other in top:
            others.add(token_id=other.token_id, logprob=other.logprob, text=other.text)


def logprobs_from_proto(entries: Iterable[pb.Logprob]) -> list[Logprob]:
    return [
        Logprob(
            entry.token_id,
            entry.logprob if entry.HasField("logprob") else None,
            entry.text,
            tuple(logprobs_from_proto(entry.top)),
        )
        for entry in entries
    ]
