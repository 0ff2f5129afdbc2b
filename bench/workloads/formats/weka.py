"""Claude Code's conversations as WEKA's kv-cache-tester records them: one JSON object for each."""

from collections.abc import Iterable
from typing import NamedTuple

from volery.bench.workloads.formats.block_ids import BlockIds
from volery.bench.workloads.formats.records import Record
from volery.bench.workloads.traces import Row, Trace


class _Turn(NamedTuple):
    number: int
    ended: float  # in the recording; when it was sent, if that is all that is known


def read_weka(records: Iterable[Record]) -> Trace:
    """Each conversation has its own clock, so they start evenly, in the order given."""
    rows: list[Row] = []
    ids, block_size = BlockIds(), 0
    for number, record in enumerate(records):
        size = record.length("block_size", 1)
        if size != (block_size := block_size or size):
            raise record.error(f"block_size is {size}, but {block_size} in those before")
        conversation = _Conversation(record, number, block_size, ids)
        conversation.add_agent(record.children("requests"), None, 0)
        rows += conversation.rows
    return Trace(rows, block_size)


class _Conversation:
    def __init__(self, record: Record, number: int, block_size: int, ids: BlockIds) -> None:
        scope = record.fields.get("hash_id_scope") or "local"
        if scope not in ("local", "global"):
            raise record.error(f"hash_id_scope must be local or global, not {scope!r:.40}")
        self._scope = number if scope == "local" else None
        self._number, self._block_size, self._ids = number, block_size, ids
        self.rows: list[Row] = []

    def add_agent(self, entries: list[Record], last: _Turn | None, origin: float) -> _Turn | None:
        """Adds an agent's requests, whose times count from `origin`, and returns its last turn.

        A turn waits for the one before, and for the sub-agents that had ended when it was sent.
        """
        subagents: list[_Turn] = []
        for position, entry in enumerate(entries):
            sent = origin + entry.time("t", "seconds")
            if entry.fields.get("type") == "subagent":
                inner = entry.children("requests") if entry.has("requests") else []
                # Some recordings count a sub-agent's times from its own start.
                own_clock = inner and origin + inner[0].time("t", "seconds") < sent - 1e-3
                end = self.add_agent(inner, last, sent if own_clock else origin)
                subagents += [end] if end and end != last else []
                continue
            joined = [x for x in subagents if x.ended <= sent]
            subagents = [x for x in subagents if x.ended > sent]
            awaited = [last, *joined] if last else joined
            pause = sent - max((x.ended for x in awaited), default=sent)
            # `think_time` counts from the same agent's last turn, so it includes any sub-agents.
            if position and not joined and entry.has("think_time"):
                pause = entry.time("think_time", "seconds")
            took = entry.time("api_time", "seconds") if entry.has("api_time") else 0
            last = _Turn(len(self.rows), sent + took)
            self._add(entry, tuple(x.number for x in awaited), max(pause, 0))
        return last

    def _add(self, entry: Record, after: tuple[int, ...], pause: float) -> None:
        length, output_length = (max(entry.length(name, 0), 1) for name in ("in", "out"))
        named = self._ids.named(entry.hash_ids() if entry.has("hash_ids") else [], self._scope)
        blocks = self._ids.padded(named, length, self._block_size)
        row = Row(self._number, length, output_length, blocks, after=after, pause=pause)
        self.rows.append(row._replace(conversation=self._number))
