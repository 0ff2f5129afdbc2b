"""The `beam` node: prefill once, then a loop of selection and one decoder step for all beams."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from volery.protos.errors import SetupError
from volery.protos.pipeline import schema
from volery.protos.pipeline.catalogue import Rows
from volery.workers.engine.startup import Model
from volery.workers.models.decoder import Decoder
from volery.workers.pipelines.catalogue import Index
from volery.workers.pipelines.graphs.beam import Search, beam_step, extensions_kept
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import REQUESTS, Feed, Read, Stage, TensorNode, padded
from volery.workers.pipelines.nodes.prefill import STARTS, TOKENS, Packed, Prefill
from volery.workers.pipelines.nodes.spelling import build_trie
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Program, Register, Repeated, Size

_STEPS = Size("steps", 6)


class BeamNotes(NamedTuple):
    packed: Packed
    excluded: set[int]  # rows of the catalogue
    closed: list[int]  # see Trie.without
    unlisted: list[int]


class BeamNode(TensorNode):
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
        if not c.generates:
            raise SetupError(f"model: a {c.architecture} cannot generate")
        self.catalogue = node.catalogue
        self._node, self._model, self._device = node, model, k.device
        requests = min(stage.spec.max_batch, max(1, stage.pack_tokens // width))
        beams = requests * width
        prefill = Prefill(
            name, stage, decoder, template, steps=node.steps, beam_slots=beams * (node.steps - 1)
        )
        self._prefill = prefill
        self.buffer_bytes = prefill.buffer_bytes
        # Logits, and in a catalogue as many children's ids and scores, at 4 to 8 bytes each.
        selection = beams * (c.vocab_size + 2 * width) * (40 if node.catalogue else 24)
        self.scratch_bytes = prefill.scratch_bytes(max(prefill.max_tokens, beams)) + selection

        self._search = _search_registers(program, width)
        self._trie = _trie_registers(program, width) if node.catalogue else {}
        self._query_starts = program.register(torch.int32, STARTS)
        with program.skipped_at_first(name) as step:
            suffixes = self._search.suffixes.seen_as(TOKENS, _STEPS)
            prefill.call_decoder(query_starts=self._query_starts, suffixes=suffixes)
        counts = range(1, requests + 1) if node.steps > 1 else ()
        shapes = [
            {REQUESTS: n, STARTS: n + 1, TOKENS: n * width, _STEPS: node.steps} for n in counts
        ]
        program.repeated.append(Repeated(step, len(program.instructions), shapes))

        end_ids = () if node.ignore_eos or node.catalogue else tuple(sorted(c.eos_ids))
        divisors = torch.tensor([(i + 1) ** node.length_penalty for i in range(node.steps)])
        more = program.register(torch.bool)
        following = prefill.token_ids, prefill.positions, prefill.slots
        program.call(
            name,
            partial(beam_step, k, c.eps, c.vocab_size, end_ids),
            [*self._search, *following, stage.make_numbers(f"{name}.scores"), more],
            x=prefill.x,
            final_norm=prefill.final_norm,
            head=program.constant(decoder.head),
            divisors=program.constant(divisors, {0: _STEPS}),
            kv_lens=prefill.kv_lens,
            first_slot=program.constant(torch.tensor([prefill.first_beam_slot], dtype=torch.int32)),
            **self._search._asdict(),
            **self._trie,
        )
        program.jump(name, step, more)

    def index(self, rows: Rows) -> Index:
        """May run on any thread."""
        trie = build_trie(rows, self._node, self._model)
        fan = max(trie.most_children + 1, extensions_kept(self._node.width, 0))
        arrays = {
            "first_edges": trie.first_edges,
            "edge_tokens": trie.edge_tokens,
            "is_item": trie.is_item,
            "fan": np.arange(fan, dtype=np.int32),
        }
        return Index(trie, {n: torch.from_numpy(x).to(self._device) for n, x in arrays.items()})

    def prepare(self, job: Job) -> None:
        notes = BeamNotes(self._prefill.pack([job.values[self._node.prompt]]), set(), [], [])
        if self.catalogue and (source := self._node.exclude):
            catalogue = job.catalogues[self.catalogue]
            rows = {row for item in job.values[source] for row in catalogue.rows_of(item, source)}
            trie = catalogue.indexes[self.name].trie
            notes = BeamNotes(notes.packed, rows, *trie.without(rows))
        job.notes[self.name] = notes

    def tokens(self, job: Job) -> int:
        return max(len(job.notes[self.name].packed.token_ids), self._node.width)

    def feed(self, jobs: list[Job]) -> Feed:
        notes: list[BeamNotes] = [job.notes[self.name] for job in jobs]
        batch = [note.packed for note in notes]
        count, width, steps = len(jobs), self._node.width, self._node.steps
        start: Search[Any] = Search(
            step=[0],
            sums=np.zeros((count, 1)),
            tokens=np.full((count, steps), -1),
            suffixes=np.full((count, steps), -1),
            nodes=np.zeros((count, 1)),
            done_scores=np.full((count, width), -math.inf),
            done_tokens=np.full((count, width, steps), -1),
            done_nodes=np.zeros((count, width)),
            open=np.ones(count),
        )
        feed = {self._query_starts: np.arange(count + 1) * width, **self._prefill.feed(batch)}
        feed |= zip(self._search, start, strict=True)
        if self.catalogue:  # jobs share a run only if they share their catalogues
            named = jobs[0].catalogues[self.catalogue].indexes[self.name].tensors | {
                "closed": padded((note.closed for note in notes), 0),
                "unlisted": padded((note.unlisted for note in notes), 0),
            }
            feed |= {register: named[name] for name, register in self._trie.items()}
        return feed

    def collect(self, jobs: list[Job], read: Read) -> None:
        s, pieces = self._search, self._model.vocabulary.pieces
        results = (
            read(register).tolist() for register in (s.done_scores, s.done_tokens, s.done_nodes)
        )
        for job, scores, sequences, nodes in zip(jobs, *results, strict=True):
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
    beams, all_beams = Size("beams", 5), Size("all_beams", 15)
    return Search(
        step=ints(1),
        sums=floats(REQUESTS, beams),
        tokens=ints(all_beams, _STEPS),
        suffixes=ints(all_beams, _STEPS),
        nodes=ints(REQUESTS, beams),
        done_scores=floats(REQUESTS, width),
        done_tokens=ints(REQUESTS, width, _STEPS),
        done_nodes=ints(REQUESTS, width),
        open=program.register(torch.bool, REQUESTS),
    )


def _trie_registers(program: Program, width: int) -> dict[str, Register]:
    ints, least = partial(program.register, torch.int32), extensions_kept(width, 0)
    return {
        "first_edges": ints(Size("nodes_and_one", 12)),
        "edge_tokens": ints(Size("edges", 10)),
        "is_item": program.register(torch.bool, Size("nodes", 11)),
        "fan": ints(Size("fan", 2000, least)),
        "closed": ints(REQUESTS, Size("closed", 8)),
        "unlisted": ints(REQUESTS, Size("unlisted", 9)),
    }
