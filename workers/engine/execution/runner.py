"""Runs the decoder over a step's chunks, without waiting for the device.

A small step takes a GPU less time than Python takes to launch its kernels. Such a step is padded
to one of a few shapes, and replayed from that shape's CUDA graph. All the graphs are recorded at
the start, so no request waits for one.
"""

import logging
from array import array
from collections.abc import Iterable
from typing import NoReturn

import torch
from torch import Tensor

from volery.workers.devices import CudaGraph, Recorder, cuda_recorder, relative_error
from volery.workers.engine.execution.inputs import Columns, StepBuffer, StepShape, padded_shapes
from volery.workers.engine.execution.memory import step_bytes
from volery.workers.engine.execution.shared_prefixes import GroupFinder
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.sizing import allocate_cache
from volery.workers.models.decoder import Decoder
from volery.workers.options import EngineOptions

logger = logging.getLogger(__name__)

LEAST_SHARED_TOKENS = 128  # a shorter prefix is not worth a pass of its own

# Graphs go on from the least number of tokens until a layer has so many multiplications that
# launches should keep ahead of a GPU.
_LEAST_RECORDED_TOKENS, _MOST_RECORDED_TOKENS, _MOST_RECORDED_WORK = 1024, 2048, 2**35
_REPLAY_TOLERANCE = 0.05
_NO_GRAPHS = "FALLING BACK to steps with no CUDA graphs, which are slower"


class ModelRunner:
    def __init__(
        self, decoder: Decoder, options: EngineOptions, share: float = 1, spare_bytes: int = 0
    ) -> None:
        """`share` of the device is its own, less `spare_bytes`."""
        device, block_size = decoder.kernels.device, options.block_size
        self.decoder, self._tp_group = decoder, decoder.tp_group
        self.max_step_tokens = tokens = options.step_tokens(device.type == "cuda")
        reserve_bytes = step_bytes(decoder, options.max_running, tokens) + spare_bytes
        self.cache = cache = allocate_cache(decoder, options, share, reserve_bytes)
        self._block_size = block_size
        self._shared_attention = options.shared_attention
        self._finder = GroupFinder(block_size, cache.layout.blocks_for(LEAST_SHARED_TOKENS))
        sequences = min(options.max_running, tokens)
        self._most = StepShape(tokens, sequences, sequences // 2)
        table = sequences * min(cache.num_blocks, cache.layout.blocks_for(decoder.max_context))
        self._buffer = StepBuffer(self._most, table, cache.spare_slot, device)
        self._drawn = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._drawn_rows: dict[Sequence, int] = {}
        self._most_recorded = 0  # tokens
        self._graphs: dict[StepShape, CudaGraph] = {}
        if options.cuda_graphs and device.type == "cuda" and decoder.kernels.own_attention:
            self.use_graphs(cuda_recorder())

    @torch.inference_mode()
    def use_graphs(self, record: Recorder) -> None:
        k, c, most = self.decoder.kernels, self.decoder.config.layer, self._most
        cheap = min(_MOST_RECORDED_WORK // c.num_parameters, _MOST_RECORDED_TOKENS)
        tokens = max(cheap, _LEAST_RECORDED_TOKENS, most.sequences)
        self._record = record
        self._most_recorded = StepShape(tokens, 1, 0).padded(most).tokens
        self._hidden = torch.empty(self._most_recorded, c.hidden, dtype=k.dtype, device=k.device)
        if self._tp_group and self._tp_group.rank:
            return  # it records what rank 0 does
        # The small shapes come last, and fit in what the large have freed.
        for shape in padded_shapes(most, self._most_recorded, self._shared_attention):
            self._execute(shape, self._buffer.write(*self._columns(()), shape))
            if not self._most_recorded:
                return
        if not all(map(self._replays_right, {1, min(2, most.tokens)})):
            logger.error("%s: a replay gave another result", _NO_GRAPHS)
            self._most_recorded, self._graphs = 0, {}

    def run(self, step: SchedulerOutput) -> Tensor:
        """The hidden states of the step's tokens, which the next step may overwrite."""
        columns, table = self._columns(step.chunks)
        tokens = step.num_tokens
        shape = StepShape(tokens, len(step.chunks), len(columns.group_starts) - 1)
        if tokens <= self._most_recorded:
            shape = shape.padded(self._most)
        return self._execute(shape, self._buffer.write(columns, table, shape))[:tokens]

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        """Run the steps of tensor-parallel rank 0."""
        while True:
            self._execute(self._most, 0)

    @property
    def num_graphs(self) -> int:
        return len(self._graphs)

    def expect(self, sequences: Iterable[Sequence], token_ids: Tensor) -> None:
        """Keep a draw on the device, so that the next step can start before the host has it."""
        self._drawn_rows = {sequence: row for row, sequence in enumerate(sequences)}
        self._drawn[: len(token_ids)] = token_ids.clamp(min=0)  # a failed draw's step is wasted

    def groups(self, chunks: tuple[Chunk, ...]) -> list["array[int]"]:
        """PagedBatch's members, group_starts and shared_lens."""
        return self._finder.columns(chunks if self._shared_attention else ())

    def _replays_right(self, tokens: int) -> bool:
        """A prompt in the spare block, which no recording has seen, with a graph and without."""
        (sequence := Sequence([1] * tokens, max_tokens=1)).block_ids.append(self.cache.spare_block)
        replayed = self.run(step := SchedulerOutput((Chunk(sequence, 0, tokens),), tokens)).clone()
        most, self._most_recorded = self._most_recorded, 0
        expected, self._most_recorded = self.run(step), most
        return relative_error(replayed, expected) <= _REPLAY_TOLERANCE

    def _columns(self, chunks: tuple[Chunk, ...]) -> tuple[Columns["array[int]"], "array[int]"]:
        token_ids, sources, positions, slots = (array("i") for _ in range(4))
        kv_lens, table_starts, table = (array("i") for _ in range(3))
        query_starts, size = array("i", [0]), self._block_size
        for chunk in chunks:
            sequence, start, end = chunk.sequence, chunk.start, chunk.end
            blocks, last = sequence.block_ids, end - 1
            if start < last:
                token_ids += sequence.token_ids[start:last]
                sources += array("i", [-1]) * (last - start)
                positions.extend(range(start, last))
                slots.extend([blocks[i // size] * size + i % size for i in range(start, last)])
            known = last < len(sequence.token_ids)
            token_ids.append(sequence.token_ids[last] if known else 0)
            sources.append(-1 if known else self._drawn_rows[sequence])
            positions.append(last)
            slots.append(blocks[last // size] * size + last % size)
            query_starts.append(len(token_ids))
            kv_lens.append(end)
            table_starts.append(len(table))
            table += blocks
        members, group_starts, shared_lens = self.groups(chunks)
        columns = Columns(
            token_ids=token_ids,
            sources=sources,
            positions=positions,
            slots=slots,
            query_starts=query_starts,
            kv_lens=kv_lens,
            table_starts=table_starts,
            members=members,
            group_starts=group_starts,
            shared_lens=shared_lens,
        )
        return columns, table

    def _forward(self, shape: StepShape) -> Tensor:
        token_ids, sources, batch = self._buffer.read(shape)
        token_ids = torch.where(sources < 0, token_ids, self._drawn[sources])
        return self.decoder.forward(token_ids, batch, self.cache.layers)

    def _execute(self, shape: StepShape, used: int) -> Tensor:
        """Run what is in the buffer. Among ranks, rank 0's arguments and buffer are the ones."""
        recorded = shape.tokens <= self._most_recorded
        if self._tp_group:
            self._tp_group.announce(header := torch.tensor([*shape, used, recorded]))
            *sizes, used, recorded = header.tolist()
            shape = StepShape(*sizes)
            self._tp_group.broadcast(self._buffer.on_host(used))
        self._buffer.upload(used)
        if not recorded:
            return self._forward(shape)
        if cuda_graph := self._graphs.get(shape):
            cuda_graph.replay()
            return self._hidden
        try:  # a recorder also runs the step
            self._graphs[shape] = self._record(
                lambda: self._hidden[: shape.tokens].copy_(self._forward(shape))
            )
        except RuntimeError:
            if self._tp_group:  # the ranks would fall out of step
                raise
            logger.exception(_NO_GRAPHS)
            self._most_recorded, self._graphs = 0, {}
            return self._forward(shape)
        return self._hidden
