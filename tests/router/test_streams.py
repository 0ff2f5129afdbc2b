import asyncio

import pytest

from volery.protos.api.errors import Exhausted, GenerationFailed
from volery.protos.api.outputs import Output
from volery.router.streams import MAX_UNREAD, Stream


class ManualTimer:
    def __init__(self):
        self.due = []

    def wake_soon(self, event):
        self.due.append(event)


def piece(text, **fields):
    return Output("id", text=text, token_ids=[ord(text)], **fields)


def test_the_first_and_last_outputs_go_at_once_and_the_rest_wait_for_the_timer():
    async def main():
        timer, received = ManualTimer(), []
        stream = Stream(1, timer)

        async def read():
            async for outputs in stream:
                received.append(outputs[0].text)

        async def after(*outputs):
            for output in outputs:
                stream.put(output)
                await asyncio.sleep(0)
            await asyncio.sleep(0)
            return received

        reader = asyncio.create_task(read())
        assert await after(piece("a"), piece("b"), piece("c")) == ["a"]
        timer.due[0].set()
        assert await after() == ["a", "bc"]
        assert await after(piece("d"), piece("e", finish_reason="stop")) == ["a", "bc", "de"]
        await reader

    asyncio.run(main())


def test_a_reader_that_falls_too_far_behind_is_cut_off():
    stream = Stream(1, ManualTimer())
    stream.put(Output("id", token_ids=[1] * MAX_UNREAD))
    assert stream.error is None
    stream.put(piece("a"))
    assert isinstance(stream.error, Exhausted)


def test_only_the_choices_that_go_on_count_for_a_move():
    stream = Stream(3, None)
    for output in (piece("a"), piece("b", finish_reason="length"), piece("c", index=1)):
        stream.put(output)
    assert (stream.so_far(), stream.longest()) == ([None, [ord("c")], []], 1)


def test_a_failure_comes_after_the_output_before_it():
    async def main():
        stream = Stream(2, ManualTimer())
        stream.put(piece("a"))
        stream.put(Output("id", error="NaN"))
        reader = aiter(stream)
        assert (await anext(reader))[0].text == "a"
        with pytest.raises(GenerationFailed, match="NaN"):
            await anext(reader)

    asyncio.run(main())
