"""Turns a step's chunks into tensors, and runs the decoder over them."""

from array import array
from itertools import accumulate

import torch
from torch import Tensor

from volery.kernels.reference import PagedBatch
from volery.workers.engine.scheduler import Chunk
from volery.workers.engine.sharing import GroupFinder
from volery.workers.models.decoder import Decoder

LEAST_SHARED_TOKENS = 128  # a shorter prefix is not worth a pass of its own


class StepBuffer:
    """A step's inputs as int32 columns of one buffer, which reaches the device in one copy.

    The columns never move, as a captured CUDA graph requires. Only the last may be long, because
    the copy takes in everything before it.
    """

    def __init__(self, capacities: list[int], device: torch.device) -> None:
        aligned = (-(-capacity // 4) * 4 for capacity in capacities)  # to 16 bytes, for Triton
        *self._starts, size = accumulate(aligned, initial=0)
        self._host = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._device = self._host.to(device)  # the same memory, on a CPU
        self._view = self._host.numpy()
        self._copied = torch.cuda.Event() if device.type == "cuda" else None

    def upload(self, columns: list["array[int]"]) -> list[Tensor]:
        if self._copied:  # a step that draws no token does not wait for the device itself
            self._copied.synchronize()
        spans = [slice(at, at + len(c)) for at, c in zip(self._starts, columns, strict=True)]
        for span, column in zip(spans, columns, strict=True):
            self._view[span] = column
        if self._copied:
            used = spans[-1].stop
            self._device[:used].copy_(self._host[:used], non_blocking=True)
            self._copied.record()
        return [self._device[span] for span in spans]


class ModelRunner:
    """Owns the KV pool's tensors."""

    def __init__(
        self,
        decoder: Decoder,
        *,
        num_blocks: int,
        block_size: int,
        max_running: int,
        max_step_tokens: int,
        shared_attention: bool,
    ) -> None:
        self.decoder = decoder
        self.caches = decoder.new_caches(num_blocks, block_size)
        self._block_size = block_size
        self._shared_attention = shared_attention
        self._finder = GroupFinder(block_size, -(-LEAST_SHARED_TOKENS // block_size))
        table = max_running * min(num_blocks, -(-len(decoder.rope) // block_size))
        capacities = [*[max_running + 1] * 4, *[max_step_tokens] * 3, *[max_running + 1] * 3, table]
        self._buffer = StepBuffer(capacities, decoder.kernels.device)

    def run(self, chunks: list[Chunk]) -> tuple[Tensor, Tensor]:
        """Returns the hidden states of all the chunks' tokens, and of those that sample."""
        columns = [array("i") for _ in range(8)]
        sampled, token_ids, positions, slots, query_starts, kv_lens, table_starts, table = columns
        size = self._block_size
        query_starts.append(0)
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            blocks = sequence.block_ids
            token_ids += sequence.token_ids[start:end]
            positions.extend(range(start, end))
            slots.extend([blocks[i // size] * size + i % size for i in range(start, end)])
            query_starts.append(len(token_ids))
            kv_lens.append(end)
            table_starts.append(len(table))
            table += blocks
            if chunk.samples:
                sampled.append(len(token_ids) - 1)

        groups = self.groups(chunks)
        members, starts, lens, rows, ids, *paged = self._buffer.upload(groups + columns)
        batch = PagedBatch(*paged)
        if groups[0]:
            batch = batch._replace(members=members, group_starts=starts, shared_lens=lens)
        hidden = self.decoder.forward(ids, batch, self.caches)
        return hidden, hidden.index_select(0, rows)

    def groups(self, chunks: list[Chunk]) -> list["array[int]"]:
        """PagedBatch's members, group_starts and shared_lens."""
        return self._finder.columns(chunks if self._shared_attention else [])
