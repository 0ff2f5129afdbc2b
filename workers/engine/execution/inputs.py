"""A step's inputs: int32 columns in one fixed buffer, padded for a CUDA graph if need be."""

from array import array
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from volery.kernels.interface import PagedBatch
from volery.workers.devices import DeviceEvent, round_up
from volery.workers.kv.cache import KVCache

T = TypeVar("T")  # a column's values, tensor, length or filler

_FEW_GROUPS = 8  # with room for more, attention splits each shared prefix among fewer programs


class Columns(NamedTuple, Generic[T]):
    """Most are PagedBatch's. The last four give the batches of the windows' tables, in which a
    sequence starts at its first block that still has pages."""

    token_ids: T
    sources: T  # for a token that the host has not seen yet, its row in the last draw; else -1
    adapter_slots: T  # empty in a step with no adapter
    positions: T
    slots: T
    query_starts: T
    kv_lens: T
    table_starts: T
    members: T
    group_starts: T
    shared_lens: T
    state_slots: T
    window_lens: T
    window_starts: T  # in the first window table
    window_places: T  # likewise, each token's block
    window_stride: T  # one number: from a window table to the next


_ZEROS: Columns[int] = Columns._make([0] * len(Columns._fields))


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    groups: int
    adapted: int = 0  # 1 if some token has an adapter

    def lengths(self) -> Columns[int]:
        by_token = dict.fromkeys(
            ["token_ids", "sources", "positions", "slots", "window_places"], self.tokens
        )
        by_sequence: Columns[int] = Columns._make([self.sequences] * len(Columns._fields))
        return by_sequence._replace(
            **by_token,
            query_starts=self.sequences + 1,
            group_starts=self.groups + 1,
            window_stride=1,
            adapter_slots=self.tokens * self.adapted,
        )

    def padded(self, most: "StepShape") -> "StepShape":
        """The next of a few shapes. A step with no prefill keeps one token for each sequence.

        Spare tokens cost their products, while spare sequences and groups cost next to nothing.
        """
        tokens = min(round_up(self.tokens), most.tokens)
        if self.tokens == self.sequences:
            tokens = sequences = min(tokens, most.sequences)
        else:
            sequences = min(most.sequences, tokens - 1)
        groups = _FEW_GROUPS if self.groups <= _FEW_GROUPS else sequences
        groups = min(groups, sequences // 2) if self.groups else 0
        return StepShape(tokens, sequences, groups, self.adapted)


def padded_shapes(most: StepShape, tokens: int, grouped: bool) -> list[StepShape]:
    """Every padded shape of a step of up to so many tokens, the largest first."""
    steps = (
        StepShape(count, sequences, groups, adapted)
        for adapted in {0, most.adapted}
        for count in range(1, tokens + 1)
        for sequences in {min(count, most.sequences), min(count - 1, most.sequences)} - {0}
        for groups in ((0, 1, _FEW_GROUPS + 1) if grouped else (0,))
    )
    return sorted({step.padded(most) for step in steps}, reverse=True)


class StepBuffer:
    """The columns never move, and reach the device in one copy. The block table follows them."""

    def __init__(
        self, most: StepShape, table_size: int, cache: KVCache, num_window_tables: int
    ) -> None:
        """Padding writes its keys and values to the cache's spare block."""
        device, self._block_size = cache.layout.device, cache.layout.block_size
        self._window_numbers = torch.arange(num_window_tables, dtype=torch.int32, device=device)[
            :, None
        ]
        aligned = (-(-length // 4) * 4 for length in most.lengths())  # to 16 bytes, for Triton
        *self._starts, self._table_start = accumulate(aligned, initial=0)
        size = self._table_start + table_size
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # the same memory, on a CPU
        self._view = self._host.numpy()
        self._spare_slot = cache.spare_slot
        self._copied = DeviceEvent(device)

    def write(self, columns: Columns["array[int]"], table: "array[int]", shape: StepShape) -> int:
        """Returns how much of the buffer is in use."""
        fillers = _ZEROS._replace(
            sources=-1,
            adapter_slots=-1,
            slots=self._spare_slot,
            query_starts=columns.query_starts[-1],
            group_starts=columns.group_starts[-1],
        )
        self._copied.wait()
        for at, column, length, filler in zip(
            self._starts, columns, shape.lengths(), fillers, strict=True
        ):
            self._view[at : at + len(column)] = column
            self._view[at + len(column) : at + length] = filler
        used = self._table_start + len(table)
        self._view[self._table_start : used] = table
        return used

    def on_host(self, used: int) -> Tensor:
        self._copied.wait()
        return self._host[:used]

    def upload(self, used: int) -> None:
        if self._device.is_cuda:
            self._device[:used].copy_(self._host[:used], non_blocking=True)
            self._copied = DeviceEvent(self._device.device)

    def read(self, shape: StepShape) -> tuple[Columns[Tensor], list[PagedBatch]]:
        """The columns and each table's batch, as views on the device."""
        spans = zip(self._starts, shape.lengths(), strict=True)
        c: Columns[Tensor] = Columns._make(self._device[at : at + length] for at, length in spans)
        batch = PagedBatch(
            positions=c.positions,
            slots=c.slots,
            query_starts=c.query_starts,
            kv_lens=c.kv_lens,
            table_starts=c.table_starts,
            block_table=self._device[self._table_start :],
            state_slots=c.state_slots,
        )
        windows = self._window_batches(c, batch) if len(self._window_numbers) else []
        if shape.groups:
            batch = batch._replace(
                members=c.members, group_starts=c.group_starts, shared_lens=c.shared_lens
            )
        return c, [batch, *windows]

    def _window_batches(self, c: Columns[Tensor], batch: PagedBatch) -> list[PagedBatch]:
        shifts, size = self._window_numbers * c.window_stride, self._block_size
        slots = batch.block_table[c.window_places + shifts] * size + c.positions % size
        return [
            # Copies, since Triton compiles a kernel anew for a pointer that is less aligned.
            batch._replace(
                kv_lens=c.window_lens, slots=own.clone(), table_starts=c.window_starts + shift
            )
            for own, shift in zip(slots, shifts, strict=True)
        ]
