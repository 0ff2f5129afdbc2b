"""The `beam` node: prefill once, then a loop of selection and one decoder step for all beams."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.common.pipelines.catalogue import Rows
from volery.kernels.quantised import as_tensors
from volery.protos.pipeline import schema
from volery.workers.devices import round_up
from volery.workers.models.decoder import Decoder
from volery.workers.models.loader import Model
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.catalogues.spelling import spell_rows
from volery.workers.pipelines.catalogues.table import Arrays
from volery.workers.pipelines.catalogues.trie import Sequences, Trie
from volery.workers.pipelines.graphs.beam import Search, beam_step, extensions_kept
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import (
    REQUESTS,
    Feed,
    Results,
    Stage,
    TensorNode,
    extended,
)
from volery.workers.pipelines.nodes.packing import STARTS, TOKENS, Packed
from volery.workers.pipelines.nodes.prefill import Prefill
from volery.workers.pipelines.nodes.searching import allowed_rows
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Program, Register, Size

_STEPS = Size("steps", 6)
_BEAMS = Size("beams", 5, most=schema.MAX_WIDTH)  # of a request
_ALL_BEAMS = Size("all_beams", 15, most=REQUESTS.most * schema.MAX_WIDTH)
_COUNTS = Size("rows_and_one", 14, most=2**30)
_LEAST_STEP_WORK = 256  # however few its beams, a step reads all the weights


class BeamNotes(NamedTuple):
    packed: Packed
    allowed: NDArray[np.bool_] | None = None  # the catalogue's rows
    counts: NDArray[np.int32] | None = None  # see Trie.running_count


class BeamNode(TensorNode):
    """With a catalogue, it is that one's Indexer."""

    def __init__(
        self,
        name: str,
        stage: Stage,
        node: schema.Beam,
        model: Model,
        decoder: Decoder,
        template: TemplateNode,
    ) -> None:
        super().__init__(name, stage.spec)
        k, c, program, width = decoder.kernels, decoder.config, stage.program, node.width
        self._catalogue, self._filters = node.catalogue, bool(node.where or node.exclude)
        self._node, self._model, self._device = node, model, k.device
        self._template = template
        requests = min(stage.spec.max_batch, max(1, stage.pack_tokens // width))
        beams = requests * width
        counts = sorted({min(round_up(n), requests) for n in range(1, requests + 1)}, reverse=True)
        prefill = Prefill(
            *(name, stage, decoder, template),
            steps=node.steps,
            beam_slots=beams * (node.steps - 1),
            request_counts=counts,
        )
        prefill.end_span()
        self._prefill = prefill
        self.buffer_bytes = prefill.buffer_bytes
        # Logits, and in a catalogue as many children's ids and scores, at 4 to 8 bytes each.
        selection = beams * (c.vocab_size + 2 * width) * (40 if node.catalogue else 24)
        self.scratch_bytes = prefill.scratch_bytes(max(prefill.max_tokens, beams)) + selection

        self._search = _search_registers(program, width)
        self._trie = _trie_registers(program, width) if node.catalogue else {}
        if self._filters:
            self._trie["counts"] = program.register(torch.int32, REQUESTS, _COUNTS)
        self._query_starts = program.register(torch.int32, STARTS)
        self._turns = program.register(torch.int64, 2)
        self._end_ids = () if node.ignore_eos or node.catalogue else tuple(sorted(c.eos_ids))
        self._fans: WeakKeyDictionary[Trie, Tensor] = WeakKeyDictionary()

        divisors = torch.tensor([(i + 1) ** node.length_penalty for i in range(node.steps)])
        more = program.register(torch.bool)
        following = prefill.token_ids, prefill.positions, prefill.slots
        select = partial(
            program.call,
            name,
            partial(beam_step, k, c.vocabulary, self._end_ids),
            [*self._search, *following, stage.make_numbers(f"{name}.scores"), more],
            x=prefill.x,
            final_norm=prefill.ends["norm_weight"],
            **{name: program.constant(x) for name, x in as_tensors("head", decoder.head).items()},
            divisors=program.constant(divisors, {0: _STEPS}),
            kv_lens=prefill.kv_lens,
            first_slot=program.constant(torch.tensor([prefill.first_beam_slot], dtype=torch.int32)),
            **self._search._asdict(),
            **self._trie,
        )
        first = len(program.instructions)
        select()
        program.end_span(first, [self._sizes(count, 1) for count in counts])
        if node.steps > 1:
            with program.loop(name, more, self._turns):
                first = len(program.instructions)
                prefill.call_decoder(
                    k.for_few_rows(),
                    query_starts=self._query_starts,
                    suffixes=self._search.suffixes.seen_as(TOKENS, _STEPS),
                )
                select()
                program.end_span(first, [self._sizes(count, width) for count in counts])

    def _sizes(self, requests: int, beams: int) -> dict[Size, int]:
        return {
            REQUESTS: requests,
            STARTS: requests + 1,
            TOKENS: requests * beams,
            _ALL_BEAMS: requests * beams,
            _BEAMS: beams,
            _STEPS: self._node.steps,
        }

    @property
    def index_key(self) -> object:
        node, files = self._node, self._model.fingerprint
        return (files, node.steps, node.item_start, node.item_end) if files else None

    def index_arrays(self, rows: Rows) -> Arrays:
        sequences = spell_rows(rows, self._node, self._model)
        return {name: torch.from_numpy(x) for name, x in sequences._asdict().items()}

    def open_index(self, arrays: Arrays) -> Trie:
        return Trie(Sequences(**{name: x.numpy() for name, x in arrays.items()}), self._device)

    def prepare(self, job: Job) -> None:
        self._note(job, allowed_rows(self, self._node, job))

    def sample(self, job: Job) -> None:
        self._template.sample(job)
        self._note(job, None)

    def _note(self, job: Job, allowed: NDArray[np.bool_] | None) -> None:
        packed = self._prefill.pack([job.values[self._node.prompt]])
        counts = self._trie_of(job.catalogues).running_count(allowed) if self._filters else None
        job.notes[self.name] = BeamNotes(packed, allowed, counts)

    def _trie_of(self, catalogues: Mapping[str, Catalogue]) -> Trie:
        return catalogues[str(self._catalogue)].indexes[self.name]

    def tokens(self, job: Job) -> int:
        return max(len(job.notes[self.name].packed.token_ids), self._node.width)

    def work(self, jobs: list[Job]) -> int:
        step = max(self._node.width * len(jobs), _LEAST_STEP_WORK)
        return super().work(jobs) + self._node.steps * step

    def resident(self, catalogues: Mapping[str, Catalogue]) -> dict[Register, Tensor]:
        if not self._catalogue:
            return {}
        if (trie := self._trie_of(catalogues)) not in self._fans:
            size = max(trie.most_children, extensions_kept(self._node.width, 0))
            self._fans[trie] = torch.arange(size, dtype=torch.int32, device=self._device)
        tensors = trie.tensors | {"fan": self._fans[trie]}
        return {self._trie[name]: tensor for name, tensor in tensors.items()}

    def sizes(self, catalogues: Mapping[str, Catalogue]) -> dict[Size, int]:
        return {_COUNTS: len(catalogues[self._catalogue].table) + 1} if self._catalogue else {}

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        """A spare request searches as the last does, but is closed from the start."""
        notes: list[BeamNotes] = [job.notes[self.name] for job in jobs]
        batch = [note.packed for note in notes]
        shape = self._prefill.shape(batch, padded)
        count, width, steps = shape.requests, self._node.width, self._node.steps
        start: Search[Any] = Search(
            step=[0],
            sums=np.zeros((count, 1)),
            tokens=np.full((count, steps), -1),
            suffixes=np.full((count, steps), -1),
            nodes=np.zeros((count, 1)),
            done_scores=np.full((count, width), -math.inf),
            done_tokens=np.full((count, width, steps), -1),
            done_nodes=np.zeros((count, width)),
            open=np.arange(count) < len(jobs),
        )
        feed = self._prefill.feed(batch, shape)
        feed |= zip(self._search, start, strict=True)
        feed[self._query_starts] = np.arange(count + 1) * width
        shortest, longest = 1 if self._end_ids else steps, steps
        if self._catalogue:
            trie = self._trie_of(jobs[0].catalogues)
            shortest, longest = trie.shortest, trie.longest
        if self._filters:
            feed[self._trie["counts"]] = extended(np.array([x.counts for x in notes]), count)
        feed[self._turns] = torch.tensor([shortest - 1, longest - 1])
        return feed

    def results(self, jobs: list[Job]) -> dict[Register, int]:
        s = self._search
        return dict.fromkeys((s.done_scores, s.done_tokens, s.done_nodes), len(jobs))

    def collect(self, jobs: list[Job], results: Results) -> None:
        pieces = self._model.vocabulary.pieces
        columns = (results[register].tolist() for register in self.results(jobs))
        for job, scores, sequences, nodes in zip(jobs, *columns, strict=True):
            scores = [score for score in scores if score != -math.inf]
            self.check_finite(job, all(map(math.isfinite, scores)))
            ids = [[token for token in row if token >= 0] for row in sequences[: len(scores)]]
            texts = [b"".join(pieces[t] for t in row).decode(errors="replace") for row in ids]
            job.values[f"{self.name}.scores"] = scores
            job.values[f"{self.name}.token_ids"] = ids
            job.values[f"{self.name}.text"] = texts
            job.values[f"{self.name}.nodes"] = nodes[: len(scores)]  # for a lookup


def _search_registers(program: Program, width: int) -> Search[Register]:
    ints, floats = partial(program.register, torch.int32), partial(program.register, torch.float32)
    return Search(
        step=ints(1),
        sums=floats(REQUESTS, _BEAMS),
        tokens=ints(_ALL_BEAMS, _STEPS),
        suffixes=ints(_ALL_BEAMS, _STEPS),
        nodes=ints(REQUESTS, _BEAMS),
        done_scores=floats(REQUESTS, width),
        done_tokens=ints(REQUESTS, width, _STEPS),
        done_nodes=ints(REQUESTS, width),
        open=program.register(torch.bool, REQUESTS),
    )


def _trie_registers(program: Program, width: int) -> dict[str, Register]:
    ints, least = partial(program.register, torch.int32), extensions_kept(width, 0)
    return {
        "first_edges": ints(Size("nodes_and_one", 12, most=2**31)),
        "edge_tokens": ints(Size("edges", 10, most=2**31)),
        **{name: ints(Size("nodes", 11, most=2**31)) for name in ("starts", "ends")},
        "fan": ints(Size("fan", 2000, least)),
    }
