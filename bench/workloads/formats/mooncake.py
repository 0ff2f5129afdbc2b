"""Traces with a request on each line: Mooncake's, AIPerf's with sessions, and Qwen-Bailian's."""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from volery.bench.workloads.formats.block_ids import BlockIds
from volery.bench.workloads.formats.records import MOST_TOKENS, Record
from volery.bench.workloads.traces import Row, Trace

USUAL_BLOCK_SIZE = 512


@dataclass(eq=False, slots=True)
class _Request:
    record: Record
    input_length: int
    output_length: int
    hash_ids: list[Hashable] | None
    timestamp_ms: float | None
    previous: "_Request | None" = None  # the turn that it follows


def read_mooncake(records: Iterable[Record]) -> Trace:
    requests = [_parse(record) for record in records]
    ordered = _link_turns(requests)
    counts = [(x.input_length, len(x.hash_ids)) for x in requests if x.hash_ids is not None]
    block_size, ids = _block_size(counts), BlockIds()
    incremental = _turns_are_increments(requests)
    prompts: dict[_Request, list[int]] = {}
    for request in ordered if incremental else requests:
        _check_cover(request, block_size)
        blocks = ids.named(request.hash_ids or [])
        if incremental and (previous := request.previous):
            request.input_length += previous.input_length + previous.output_length
            if request.input_length > MOST_TOKENS:
                raise request.record.error(f"the session has grown past {MOST_TOKENS:,} tokens")
            # What follows an answer is the session's own, whatever its ids.
            blocks = prompts[previous][: previous.input_length // block_size]
        prompts[request] = ids.padded(blocks, request.input_length, block_size)
    return Trace(_rows(ordered, prompts), block_size)


def _parse(record: Record) -> _Request:
    """A session's turns may lack their times and their ids."""
    required = not record.has("session_id")
    timestamp_ms = None
    if record.has("parent_chat_id"):
        timestamp_ms = 1000 * record.time("timestamp", "seconds")
    elif required or record.has("timestamp"):
        timestamp_ms = record.time("timestamp", "milliseconds")
    lengths = record.length("input_length", 1), max(record.length("output_length", 0), 1)
    hash_ids = record.hash_ids() if required or record.fields.get("hash_ids") else None
    return _Request(record, *lengths, hash_ids, timestamp_ms)


def _link_turns(requests: list[_Request]) -> list[_Request]:
    """Sets each `previous`, and returns the requests with every turn after the one it follows."""
    if all(x.timestamp_ms is not None for x in requests):
        requests = sorted(requests, key=lambda x: x.timestamp_ms or 0)
    chats: dict[Hashable, _Request] = {}
    sessions: dict[Hashable, _Request] = {}
    for request in requests:
        if (record := request.record).has("parent_chat_id"):
            request.previous = chats.get(record.id("parent_chat_id"))  # an excerpt may lack it
            chats[record.id("chat_id")] = request
        elif record.has("session_id"):
            request.previous = sessions.get(session := record.id("session_id"))
            sessions[session] = request
    return requests


def _turns_are_increments(requests: list[_Request]) -> bool:
    """AIPerf takes a session's later turn as what is added after the last answer. Files with whole
    prompts look the same, but for this: a turn begins with the same block as the one before."""
    if any(x.record.has("parent_chat_id") for x in requests):
        return False
    repeats = [
        bool(x.hash_ids and x.previous.hash_ids and x.hash_ids[0] == x.previous.hash_ids[0])
        for x in requests
        if x.previous
    ]
    return 2 * sum(repeats) < len(repeats)


def _rows(requests: list[_Request], prompts: dict[_Request, list[int]]) -> list[Row]:
    starts = _starts([x for x in requests if not x.previous])
    followed = {x.previous for x in requests}
    conversations: dict[_Request, list[Row]] = {}  # by their first turns
    places: dict[_Request, tuple[_Request, int]] = {}  # its first turn, and its own number
    for x in requests:
        row = Row(0, x.input_length, x.output_length, prompts[x])
        if x.previous:
            first, turn = places[x.previous]
            turns = conversations[first]
            row = row._replace(after=(turn,), pause=_pause(x, x.previous))
            row = row._replace(seconds=turns[0].seconds, conversation=turns[0].conversation)
        else:
            number = len(conversations) if x in followed else None
            first, turns = x, conversations.setdefault(x, [])
            row = row._replace(seconds=starts[x], conversation=number)
        places[x] = first, len(turns)
        turns.append(row)
    rows = [row for turns in conversations.values() for row in turns]
    return sorted(rows, key=lambda row: row.seconds)


def _starts(openings: list[_Request]) -> dict[_Request, float]:
    """In seconds. Sessions with no times at all start evenly, in the file's order."""
    times = {x: x.timestamp_ms for x in openings if x.timestamp_ms is not None}
    if not times:
        return {x: i for i, x in enumerate(openings)}
    if untimed := [x for x in openings if x not in times]:
        raise untimed[0].record.error("timestamp is missing, and other sessions start with one")
    first = min(times.values())
    return {x: (time - first) / 1000 for x, time in times.items()}


def _pause(request: _Request, previous: _Request) -> float:
    if request.record.has("delay"):
        if (delay := request.record.time("delay", "milliseconds")) < 0:
            raise request.record.error(f"delay must be at least 0, not {delay}")
        return delay / 1000
    if request.timestamp_ms is None or previous.timestamp_ms is None:
        return 0
    return max(request.timestamp_ms - previous.timestamp_ms, 0) / 1000


def _check_cover(request: _Request, block_size: int) -> None:
    """Some traces leave out the last, partial block."""
    if request.hash_ids is None:
        return
    count, length = len(request.hash_ids), request.input_length
    if not length // block_size <= count <= math.ceil(length / block_size):
        raise request.record.error(
            f"{count} hash_ids do not cover an input_length of {length} in the trace's blocks of "
            f"{block_size} tokens"
        )


def _block_size(rows: list[tuple[int, int]]) -> int:
    """The power of two that fits the most rows, so that one faulty row is the one reported."""
    sizes = [USUAL_BLOCK_SIZE, *(2**i for i in range(14))]

    def fitting(size: int) -> int:
        with_last = sum(count == -(-length // size) for length, count in rows)
        return max(with_last, sum(count == length // size for length, count in rows))

    return max(sizes, key=fitting)
