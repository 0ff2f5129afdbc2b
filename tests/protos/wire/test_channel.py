"""The channel between router and worker."""

import asyncio
import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery.client.requests import prompt_request
from volery.protos import volery_pb2
from volery.protos.api.outputs import Logprob, Output
from volery.protos.api.request import KvPeer, ReplyForm, Request
from volery.protos.api.sampling import ModelLimits, SamplingParams
from volery.protos.pipeline.messages import CatalogueState, PipelineState, Stamps
from volery.protos.wire import channel, frames
from volery.protos.wire.channel import Channel
from volery.protos.wire.frames import (
    VERSION,
    CacheChanges,
    Hello,
    Load,
    Reply,
    Run,
    Step,
    Tokens,
    UpdateCall,
    Welcome,
    Work,
)
from volery.protos.wire.logprobs import unpack_logprobs

from support.engines import greedy
from support.servers import LocalCluster, eventually

PARAMS = SamplingParams(
    logit_bias={3: -1.5},
    stop=["é"],
    stop_token_ids=[1],
    seed=-(2**63),
    choice=["a"],
    bad_words=["b"],
)
ENTRY = Logprob(1, -0.5, "a", (Logprob(2, -0.25, "b"),))
REPLICA = PipelineState(
    "eager", 9, {"books": CatalogueState("f00", 3, Stamps(1, 2**62), "ba")}, stamp=5
)
PEER = KvPeer("10.0.0.1", 4000, "secret", 9)
PUT = UpdateCall("d", "upload", ["books/file", b"\xff", 1])


@pytest.mark.parametrize(
    "frame",
    [
        Hello(1, "secret"),
        Welcome(
            ModelLimits(320, 512, 64), {"p": REPLICA}, 16, 512, 1, PEER, "rule", 7, "cpu", "c++"
        ),
        Work(
            [
                Request(
                    "a",
                    [1, 2],
                    PARAMS,
                    b"\xff",
                    True,
                    3,
                    ReplyForm("begun", [["f", "{}"]]),
                    [[4]],
                    peer=PEER,
                )
            ],
            ["b"],
            [Run("c", "p", {"q": [1]})],
            [PUT, UpdateCall("e", "commit", [])],
            bequests=[frames.Bequest(PEER, 0, 2)],
        ),
        Step(
            [Output("a", 1, "🦉", [1], "stop", 4)],
            Load(1, 2, adapters=["digest"], loaded_tokens=[1, 2, 3], source_costs=[0.5, 1.0, 2.0]),
            [Reply("c", None, "bad", "q")],
            [CacheChanges(3, bytes(8), b"", True, 2)],
            Tokens(["a"], [5], ["é"]),
            "draining",
            others=frames.Booked(1, 2, 3),
        ),
    ],
)
def test_a_frame_arrives_as_it_was_sent(frame):
    assert repr(frames.decode(frames.encode(frame))) == repr(frame)


def test_logprobs_arrive_packed_and_can_be_joined():
    sent = Output("a", logprobs=[ENTRY], prompt_logprobs=[Logprob(0, None, "")])
    (got,) = frames.decode(frames.encode(Step([sent], Load()))).outputs
    both = unpack_logprobs(got.packed_prompt_logprobs + got.packed_logprobs)
    assert list(both) == [*sent.prompt_logprobs, ENTRY]


@given(st.binary(max_size=40))
def test_junk_is_a_bad_frame(data):
    with pytest.raises(frames.BadFrame):
        frames.decode(data)


def test_engine_proto_and_client_have_the_same_parameters():
    names = {field.name for field in dataclasses.fields(SamplingParams)}
    assert names == set(volery_pb2.SamplingParams.DESCRIPTOR.fields_by_name)
    assert prompt_request("a", dict.fromkeys(names)).text == "a"


@pytest.fixture(scope="module")
def cluster(tiny):
    with LocalCluster(tiny[1]) as cluster:
        yield cluster


async def connect(endpoint, first_frame):
    link = Channel(*await asyncio.open_connection(endpoint.host, endpoint.port))
    link.send(first_frame)
    return link


def test_a_worker_hangs_up_on_a_peer_without_its_secret(cluster):
    endpoint = cluster.endpoints[0]
    work = Work([Request("a", [1], greedy(1))])

    async def try_with(frame):
        link = await connect(endpoint, frame)
        with pytest.raises(ConnectionError, match=r"closed|reset"):
            await link.receive(Welcome)
        link.close()

    for frame in (Hello(VERSION, "é"), Hello(0, endpoint.secret), Hello(VERSION, "x" * 2000), work):
        cluster.run(try_with(frame))


def test_a_second_router_gets_its_own_outputs_and_its_work_ends_when_it_goes_silent(
    cluster, monkeypatch
):
    endpoint, engine = cluster.endpoints[0], cluster.engines[0]
    monkeypatch.setattr(channel, "SILENCE_LIMIT_S", 2.5)  # the first router's heartbeat is quicker
    first_link = cluster.fleet.links[0]

    async def go_silent():
        link = await connect(endpoint, Hello(VERSION, endpoint.secret))
        await link.receive(Welcome)
        link.send(Work([Request(str(i), [i], greedy(500, n=128)) for i in range(8)]))
        seen = set()
        with pytest.raises(ConnectionError, match="closed"):
            while True:
                seen |= {output.request_id for output in (await link.receive(Step)).outputs}
        link.close()
        return seen

    assert "0" in cluster.run(go_silent())
    eventually(lambda: not engine.busy, seconds=10)
    assert cluster.fleet.links == [first_link]
