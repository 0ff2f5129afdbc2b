"""Translates between the gRPC messages and the plain types used elsewhere. Internal."""

from collections.abc import Iterable
from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.outputs import FinishReason, Logprob, Output
from volery.protos.sampling import SamplingParams

FINISH_REASONS: dict[int, FinishReason] = {
    pb.FINISH_REASON_STOP: "stop",
    pb.FINISH_REASON_LENGTH: "length",
}
_FINISH_CODES: dict[FinishReason | None, Any] = {v: k for k, v in FINISH_REASONS.items()}


def params_from_proto(message: pb.SamplingParams) -> SamplingParams:
    """Fields that are not set keep their defaults."""
    given: dict[str, Any] = {field.name: value for field, value in message.ListFields()}
    given["logit_bias"] = dict(message.logit_bias)
    given["stop"] = tuple(message.stop)
    given["stop_token_ids"] = tuple(message.stop_token_ids)
    given["choice"] = tuple(message.choice)
    return SamplingParams(**given)


def choice_to_proto(output: Output) -> pb.Choice:
    return pb.Choice(
        index=output.index,
        text=output.text,
        reasoning=output.reasoning,
        token_ids=output.token_ids,
        finish_reason=_FINISH_CODES.get(output.finish_reason),
        logprobs=logprobs_to_proto(output.logprobs),
    )


def logprobs_to_proto(entries: Iterable[Logprob]) -> list[pb.Logprob]:
    return [
        pb.Logprob(token_id=token_id, logprob=logprob, text=text, top=logprobs_to_proto(top))
        for token_id, logprob, text, top in entries
    ]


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
