"""What a router is sent of a step."""

from volery.protos.api.outputs import Output
from volery.protos.wire.frames import Load, Step, Work
from volery.workers import Request, SamplingParams
from volery.workers.serving.connections import Connections


class Router(list):
    __hash__, send = object.__hash__, list.append


def test_a_steps_tokens_of_one_request_keep_their_order_whatever_form_each_takes():
    connections, router = Connections(), Router()
    connections.send_snapshot(router, [])
    connections.note(router, Work([Request("a", [1], SamplingParams())]))
    connections.send(Step([Output("a", token_ids=[0])], Load()))
    outputs = [Output("a", token_ids=[i], reasoning="hm" * (i == 2)) for i in (1, 2, 3)]
    connections.send(Step(outputs, Load()))
    frame = router[-1]
    assert [*frame.tokens.token_ids, *(x.token_ids[0] for x in frame.outputs)] == [1, 2, 3]
