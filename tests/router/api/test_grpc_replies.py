"""A reply that is joined from pieces is the one that protobuf would have built whole."""

import pytest

from volery.protos import volery_pb2 as pb
from volery.protos.api.outputs import Logprob, Output
from volery.protos.wire.logprobs import pack_logprobs
from volery.router.api.grpc.choices import serialise_reply


@pytest.mark.parametrize("bits", [7, 14, 21])
def test_pieces_of_every_length_around_a_varints_step_are_read_back(bits):
    for length in range(2**bits - 40, 2**bits + 2):
        text = "a" * length
        packed = pack_logprobs(
            [Logprob(0, None, ""), Logprob(5, -1.5, text, (Logprob(6, 0, "é"),))]
        )
        top = [{"token_id": 6, "logprob": 0, "text": "é"}]
        logprobs = [{}, {"token_id": 5, "logprob": -1.5, "text": text, "top": top}]
        outputs = [
            Output("r", packed_prompt_logprobs=packed),
            Output("r", 1, text),
            Output("r", 2, "", [0, 5], "length", reasoning="so", packed_logprobs=packed),
        ]
        last = {"token_ids": [0, 5], "finish_reason": pb.FINISH_REASON_LENGTH, "reasoning": "so"}
        choices = [{}, {"index": 1, "text": text}, {"index": 2, "logprobs": logprobs, **last}]

        joined = serialise_reply(pb.GenerateResponse(model="m", resumable=True), outputs)
        assert pb.GenerateResponse.FromString(joined) == pb.GenerateResponse(
            model="m", resumable=True, choices=choices, prompt_logprobs=logprobs
        )
