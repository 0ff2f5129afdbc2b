"""Serialises a reply with a worker's outputs.

protobuf holds the GIL while it serialises a message, and a reply may have a million logprobs. So
each token's is serialised alone, and the fields are joined as the wire format allows.
"""

from collections.abc import Iterator
from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.api.convert import FINISH_REASONS
from volery.protos.api.outputs import FinishReason, Output
from volery.protos.wire.logprobs import unpack_logprobs

_FINISH_CODES: dict[FinishReason | None, Any] = {v: k for k, v in FINISH_REASONS.items()}
_LENGTH_DELIMITED = 2  # the wire type of a message within another


def serialise_reply(head: pb.GenerateResponse, outputs: list[Output]) -> bytes:
    """`head` has all but the choices and the prompt's logprobs."""
    choices = (_field(head.CHOICES_FIELD_NUMBER, _choice(x)) for x in outputs)
    of_prompt = _logprobs(head.PROMPT_LOGPROBS_FIELD_NUMBER, outputs[0].packed_prompt_logprobs)
    return b"".join([head.SerializeToString(), *choices, *of_prompt])


def _choice(output: Output) -> bytes:
    choice = pb.Choice(
        index=output.index,
        text=output.text,
        reasoning=output.reasoning,
        token_ids=output.token_ids,
        finish_reason=_FINISH_CODES.get(output.finish_reason),
    )
    logprobs = _logprobs(choice.LOGPROBS_FIELD_NUMBER, output.packed_logprobs)
    return b"".join([choice.SerializeToString(), *logprobs])


def _logprobs(field_number: int, packed: bytes) -> Iterator[bytes]:
    for token_id, logprob, text, top in unpack_logprobs(packed):
        entry = pb.Logprob(token_id=token_id, logprob=logprob, text=text)
        for other in top:
            entry.top.add(token_id=other.token_id, logprob=other.logprob, text=other.text)
        yield _field(field_number, entry.SerializeToString())


def _field(number: int, message: bytes) -> bytes:
    """The tag, which is one byte for a number under 16, the length as a varint, and the message."""
    header, length = [number << 3 | _LENGTH_DELIMITED], len(message)
    while length > 0x7F:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return b"".join([bytes([*header, length]), message])
