"""Translates between the gRPC messages and the plain types used elsewhere."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.api.outputs import FinishReason, Logprob
from volery.protos.api.sampling import PARAMETERS, SamplingParams

FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
_CONTAINERS: dict[type, type] = {Sequence: tuple, Mapping: dict}


def params_from_proto(message: pb.SamplingParams, **defaults: Any) -> SamplingParams:
    """Fields that are not set take these defaults, or else their own."""
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    for name, value in given.items():
        if plain := _CONTAINERS.get(PARAMETERS[name].kind):
            given[name] = plain(value)
    return SamplingParams(**defaults | given)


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
