"""Runs the decoder over a step's chunks, without waiting for the device.

A small step takes a GPU less time than Python takes to launch its kernels. Such a step is padded
to one of a few shapes, and replayed from that shape's CUDA graph. All the graphs are recorded at
the start, so no request waits for one.
"""

import logging
from array import array
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import NoReturn

import torch
from torch import Tensor

from volery.kernels.select import verify_lora
from volery.workers.devices import CudaGraph, Recorder, cuda_recorder, relative_error
from volery.workers.engine.execution.columns import step_columns
from volery.workers.engine.execution.inputs import Columns, StepBuffer, StepShape, padded_shapes
from volery.workers.engine.execution.memory import step_bytes
from volery.workers.engine.execution.shared_prefixes import GroupFinder
from volery.workers.engine.scheduling.output import Chunk, SchedulerOutput
from volery.workers.kv.blocks import StateCopy
from volery.workers.kv.pool import PagePool
from volery.workers.kv.sequence import Sequence
from volery.workers.kv.sizing import allocate_cache
from volery.workers.models.adapters.bank import AdapterBank
from volery.workers.models.adapters.files import AdapterWeights
from volery.workers.models.decoder import Decoder
from volery.workers.models.layers.contents import active_parameters
from volery.workers.options import EngineOptions

logger = logging.getLogger(__name__)

LEAST_SHARED_TOKENS = 128  # a shorter prefix is not worth a pass of its own

# Graphs go on from the least number of tokens until a layer has so many multiplications that
# launches should keep ahead of a GPU.
_LEAST_RECORDED_TOKENS, _MOST_RECORDED_TOKENS, _MOST_RECORDED_WORK = 1024, 2048, 2**35
_REPLAY_TOLERANCE = 0.05
_NO_COPIES = torch.empty(0, 0, dtype=torch.long)
_NO_GRAPHS = "FALLING BACK to steps with no CUDA graphs, which are slower"


class ModelRunner:
    def __init__(
        self, decoder: Decoder, options: EngineOptions, share: float = 1, spare_bytes: int = 0
    ) -> None:
        """`share` of the device is its own, less `spare_bytes`."""
        device, block_size = decoder.kernels.device, options.block_size
        self.decoder, self._tp_group = decoder, decoder.tp_group
        self.max_step_tokens = tokens = options.step_tokens(device.type == "cuda")
        self.adapter_slots = 0 if self._tp_group else options.lora_slots(decoder.on_gpu)
        self._max_lora_rank = options.max_lora_rank
        if self.adapter_slots and options.max_loras:  # before the pool takes what is left
            shape = decoder.config.kernel_shapes(block_size)[0]
            verify_lora(decoder.kernels, shape, self._bank.rank)
        drafts = options.drafter(decoder.on_gpu) != "off"
        reserve_bytes = step_bytes(decoder, options.max_running, tokens, drafts) + spare_bytes
        cache, self.max_running = allocate_cache(decoder, options, share, reserve_bytes)
        self.cache, self._window_tables = cache, decoder.config.pages.num_window_tables
        self._shared_attention = options.shared_attention and decoder.config.pages.has_full_layers
        self._finder = GroupFinder(block_size, cache.layout.blocks_for(LEAST_SHARED_TOKENS))
        sequences = min(self.max_running, tokens)
        self._most = StepShape(tokens, sequences, sequences // 2, int(self.adapter_slots > 0))
        table = sequences * cache.table_entries(decoder.max_context)
        self._buffer = StepBuffer(self._most, table, cache, self._window_tables)
        self._drawn = torch.zeros(sequences, dtype=torch.int32, device=device)
        self._drawn_rows: dict[Sequence, int] = {}
        self._most_recorded = 0  # tokens
        self._graphs: dict[StepShape, CudaGraph] = {}
        if options.cuda_graphs and device.type == "cuda" and decoder.kernels.own_attention:
            self.use_graphs(cuda_recorder())

    @torch.inference_mode()
    def use_graphs(self, record: Recorder) -> None:
        k, c, most = self.decoder.kernels, self.decoder.config.layer, self._most
        cheap = min(_MOST_RECORDED_WORK // active_parameters(c), _MOST_RECORDED_TOKENS)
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
        adapted = int(len(columns.adapter_slots) > 0)
        shape = StepShape(tokens, len(step.chunks), len(columns.group_starts) - 1, adapted)
        if tokens <= self._most_recorded:
            shape = shape.padded(self._most)
        copies = _as_rows(step.copies)
        return self._execute(shape, self._buffer.write(columns, table, shape), copies)[:tokens]

    def copy_states(self, copies: tuple[StateCopy, ...]) -> None:
        """Ahead of the step that they were due with. There must be no other ranks."""
        if copies:
            assert isinstance(self.cache, PagePool)
            self.cache.copy_states(_as_rows(copies))

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        """Run the steps of tensor-parallel rank 0."""
        while True:
            self._execute(self._most, 0)

    def load_adapter(self, slot: int, weights: AdapterWeights) -> None:
        self._bank.load(slot, weights)

    @cached_property
    def _bank(self) -> AdapterBank:
        return AdapterBank(self.decoder, self.adapter_slots, self._max_lora_rank)

    @cached_property
    def _adapted_decoder(self) -> Decoder:
        return replace(self.decoder, loras=self._bank.layers)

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
        sequence.window_pages.extend([self.cache.spare_block] * self._window_tables)
        replayed = self.run(step := SchedulerOutput((Chunk(sequence, 0, tokens),), tokens)).clone()
        most, self._most_recorded = self._most_recorded, 0
        expected, self._most_recorded = self.run(step), most
        return relative_error(replayed, expected) <= _REPLAY_TOLERANCE

    def _columns(self, chunks: tuple[Chunk, ...]) -> tuple[Columns["array[int]"], "array[int]"]:
        return step_columns(
            chunks, self.cache, self._window_tables, self._drawn_rows, self.groups(chunks)
        )

    def _forward(self, shape: StepShape) -> Tensor:
        c, batches = self._buffer.read(shape)
        token_ids = torch.where(c.sources < 0, c.token_ids, self._drawn[c.sources])
        decoder = self._adapted_decoder if shape.adapted else self.decoder
        return decoder.forward(token_ids, batches, self.cache.layers, c.adapter_slots)

    def _execute(self, shape: StepShape, used: int, copies: Tensor = _NO_COPIES) -> Tensor:
        """Run what is in the buffer. Among ranks, rank 0's arguments and buffer are the ones."""
        recorded = shape.tokens <= self._most_recorded
        if self._tp_group:
            self._tp_group.announce(header := torch.tensor([*shape, used, recorded, *copies.shape]))
            *sizes, used, recorded, num_copies, width = header.tolist()
            shape = StepShape(*sizes)
            self._tp_group.broadcast(self._buffer.on_host(used))
            if num_copies:
                copies = copies if len(copies) else copies.new_empty(num_copies, width)
                self._tp_group.broadcast(copies)
        self._buffer.upload(used)
        if len(copies):
            assert isinstance(self.cache, PagePool)
            self.cache.copy_states(copies)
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


def _as_rows(copies: tuple[StateCopy, ...]) -> Tensor:
    return torch.tensor([[x.saves, x.slot, *x.pages] for x in copies]) if copies else _NO_COPIES
