"""The prefill-only nodes: `score` and `embed`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from volery.protos.api.errors import SetupError
from volery.protos.pipeline import schema
from volery.workers.models.decoder import Decoder
from volery.workers.models.loader import Model
from volery.workers.pipelines.graphs import heads
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import (
    REQUESTS,
    Feed,
    Results,
    Stage,
    TensorNode,
    as_table,
    extended,
)
from volery.workers.pipelines.nodes.heads import load_head
from volery.workers.pipelines.nodes.prefill import ENTRIES, PROMPTS, TOKENS, Packed, Prefill
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Register, Size


class _PrefillNode(TensorNode):
    _rows: Register  # its result, with a row for each prompt

    def __init__(
        self, name: str, stage: Stage, decoder: Decoder, template: TemplateNode, mean: bool = False
    ) -> None:
        super().__init__(name, stage.spec)
        self._template, self._prompts = template, template.name
        self._many = self.is_list(template.name)
        self._prefill = Prefill(name, stage, decoder, template, every_state=mean)
        self.buffer_bytes = self._prefill.buffer_bytes
        self.scratch_bytes = self._prefill.scratch_bytes(self._prefill.max_tokens)

    def prepare(self, job: Job) -> None:
        job.notes[self.name] = self._prefill.pack(job.entries(self._prompts, self._many))

    def sample(self, job: Job) -> None:
        self._template.sample(job)
        self.prepare(job)

    def results(self, jobs: list[Job]) -> dict[Register, int]:
        return {self._rows: sum(len(packed.lengths) for packed in self._batch(jobs))}

    def tokens(self, job: Job) -> int:
        return len(job.notes[self.name].token_ids)

    def _batch(self, jobs: list[Job]) -> list[Packed]:
        return [job.notes[self.name] for job in jobs]

    def _rows_by_job(self, jobs: list[Job], results: Results) -> Iterator[tuple[Job, Tensor]]:
        parts = results[self._rows].split([len(packed.lengths) for packed in self._batch(jobs)])
        for job, part in zip(jobs, parts, strict=True):
            self.check_finite(job, bool(part.isfinite().all()))
            yield job, part[: len(job.entries(self._prompts, self._many))]


class ScoreNode(_PrefillNode):
    def __init__(
        self,
        name: str,
        stage: Stage,
        node: schema.Score,
        model: Model,
        decoder: Decoder,
        template: TemplateNode,
    ) -> None:
        head, program = load_head(node, model, stage.spec), stage.program
        self._labels = head.labels
        self._label = self._choose_label(name, node, stage)
        self._pad_id = decoder.config.pad_id if node.head == "classifier" else None
        super().__init__(name, stage, decoder, template)

        self._bound = stage.spec.types[template.name].bound
        self._places = program.register(torch.int32, REQUESTS, ENTRIES)
        self._rows = program.register(torch.float32, PROMPTS, len(head.labels))
        weights = {
            f"{kind}{i}": program.constant(tensor)
            for i, layer in enumerate(head.layers)
            for kind, tensor in zip(("weight", "bias"), layer, strict=True)
        }
        settings = decoder.config.vocabulary.eps, node.activation, node.output, self._label
        program.call(
            name,
            partial(heads.score_head, decoder.kernels, *settings),
            [self._rows, stage.make_numbers(name)],
            x=self._prefill.x,
            final_norm=self._prefill.final_norm,
            places=self._places,
            **weights,
        )
        self._prefill.end_span()

    def _choose_label(self, name: str, node: schema.Score, stage: Stage) -> int:
        """A checkpoint's first label is often its negative one, so there is no default for it."""
        choices = ", ".join(self._labels)
        if node.label is not None:
            if node.label not in self._labels:
                raise SetupError(f"label: must be one of {choices}, not {node.label}")
            return self._labels.index(node.label)
        used = stage.spec.readers(name) or name in stage.spec.outputs.values()
        if used and node.head != "labels" and len(self._labels) > 1:
            raise SetupError(f"label: is missing; say which of {choices} is the score")
        return 0

    def prepare(self, job: Job) -> None:
        """transformers reads a classifier at the last token that is not padding."""
        prompts = list(job.entries(self._prompts, self._many))
        for i, prompt in enumerate(prompts):
            if prompt[-1] == self._pad_id:
                real = [at for at, token in enumerate(prompt) if token != self._pad_id]
                prompts[i] = prompt[: max(real, default=0) + 1]
        job.notes[self.name] = self._prefill.pack(prompts)

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        batch, first, places = self._batch(jobs), 0, []
        for job, packed in zip(jobs, batch, strict=True):
            places.append(list(range(first, first + len(job.entries(self._prompts, self._many)))))
            first += len(packed.lengths)
        shape = self._prefill.shape(batch, padded)
        table = extended(as_table(places, -1, self._bound), shape.requests)
        return self._prefill.feed(batch, shape) | {self._places: table}

    def collect(self, jobs: list[Job], results: Results) -> None:
        for job, rows in self._rows_by_job(jobs, results):
            best = [self._labels[i] for i in rows.argmax(1).tolist()]
            job.give(self.name, rows[:, self._label].tolist(), self._many)
            job.give(f"{self.name}.all", rows.tolist(), self._many)
            job.give(f"{self.name}.label", best, self._many)


class EmbedNode(_PrefillNode):
    def __init__(
        self, name: str, stage: Stage, node: schema.Embed, decoder: Decoder, template: TemplateNode
    ) -> None:
        super().__init__(name, stage, decoder, template, mean=node.pooling == "mean")
        k, c, program, prefill = decoder.kernels, decoder.config, stage.program, self._prefill
        self._rows = program.register(torch.float32, PROMPTS, c.layer.hidden)
        self._owners = program.register(torch.int32, TOKENS)
        self._prompt_sizes = program.register(torch.int32, PROMPTS, 3)
        inputs = {"x": prefill.x, "final_norm": prefill.final_norm}
        if node.pooling == "mean":
            states = k.rms_norm(
                prefill.opening_states, decoder.final_norm, c.vocabulary.eps
            ).float()
            sums = torch.cat([torch.zeros_like(states[:1]), states.cumsum(0)])
            inputs["opening_sums"] = program.constant(sums, {0: Size("opening_tokens", 9)})
            inputs |= {"owners": self._owners, "prompt_sizes": self._prompt_sizes}
        pool: Callable[..., object] = (
            heads.mean_pooling if node.pooling == "mean" else heads.last_pooling
        )
        program.call(
            name, partial(pool, k, c.vocabulary.eps, node.normalize), [self._rows], **inputs
        )
        prefill.end_span()

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        batch, owners = self._batch(jobs), []
        sizes: list[tuple[int, int, int]] = []
        shape = self._prefill.shape(batch, padded)
        for packed in batch:
            first = len(sizes)
            owners.append(first + np.where(packed.owners < 0, shape.prompts, packed.owners))
            sizes += [(first, packed.reused, length) for length in packed.lengths]
        return self._prefill.feed(batch, shape) | {
            self._owners: extended(np.concatenate(owners), shape.tokens, 2 * shape.prompts),
            self._prompt_sizes: extended(np.array(sizes), shape.prompts),
        }

    def collect(self, jobs: list[Job], results: Results) -> None:
        for job, rows in self._rows_by_job(jobs, results):
            job.give(self.name, rows.tolist(), self._many)
