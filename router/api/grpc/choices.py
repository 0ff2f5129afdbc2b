"""Writes a worker's outputs into a reply."""

from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.api.convert import FINISH_REASONS
from volery.protos.api.outputs import FinishReason, Output
from volery.protos.wire.logprobs import unpack_logprobs

_FINISH_CODES: dict[FinishReason | None, Any] = {v: k for k, v in FINISH_REASONS.items()}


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
