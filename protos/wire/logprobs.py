"""A router keeps logprobs packed, since one prompt may have a million. They join as bytes."""

import io
from collections.abc import Iterator

import msgpack

from volery.protos.api.outputs import Logprob


def pack_logprobs(entries: list[Logprob]) -> bytes:
    pack = msgpack.Packer().pack
    return b"".join([pack(entry) for entry in entries])


def unpack_logprobs(packed: bytes) -> Iterator[Logprob]:
    for token_id, logprob, text, top in msgpack.Unpacker(io.BytesIO(packed)) if packed else ():
        others = (Logprob(other_id, value, name) for other_id, value, name, _ in top)
        yield Logprob(token_id, logprob, text, tuple(others))
