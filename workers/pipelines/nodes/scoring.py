"""The nodes that take one pass over their prompts: `score` and `embed`."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from volery.protos.api.errors import InvalidRequest, SetupError
from volery.protos.pipeline import schema
from volery.workers.models.decoder import Decoder
from volery.workers.models.loader import Model
from volery.workers.models.network import Encoder, Network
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
from volery.workers.pipelines.nodes.encoding import Encoding
from volery.workers.pipelines.nodes.heads import Head, embedding_head, head_labels, scoring_head
from volery.workers.pipelines.nodes.packing import ENTRIES, PROMPTS, TOKENS, Packed, PackedPass
from volery.workers.pipelines.nodes.prefill import Prefill
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Register, Size


class _PoolingNode(TensorNode):
    _rows: Register  # its result, with a row for each prompt

    def __init__(
        self,
        name: str,
        stage: Stage,
        model: Model,
        network: Network,
        template: TemplateNode,
        head: Head,
    ) -> None:
        """It adds all the calls but the head's, and gathers the arguments for that."""
        super().__init__(name, stage.spec)
        self._template, self._prompts = template, template.name
        self._many, self._mean = self.is_list(template.name), head.spec.pooling == "mean"
        self._pass: PackedPass
        if isinstance(network, Decoder):
            self._pass = Prefill(name, stage, network, template, every_state=self._mean)
        else:
            assert isinstance(network, Encoder)
            self._pass = Encoding(name, stage, model, network, template, head.spec.pooling)
        self.buffer_bytes = self._pass.buffer_bytes
        self.scratch_bytes = self._pass.scratch_bytes(self._pass.max_tokens)

        k, c, program = network.kernels, network.config, stage.program
        self._settings = k, c.vocabulary, tuple((x.kind, x.eps) for x in head.spec.steps)
        x = self._pass.x if self._mean else self._pass.x.seen_as(PROMPTS, c.layer.hidden)
        self._inputs = {"x": x, **self._pass.ends}
        for i, weights in enumerate(head.weights):
            self._inputs |= {f"{kind}{i}": program.constant(y) for kind, y in weights.items()}
        if self._mean:
            sums = self._pass.opening_sums()
            self._inputs["opening_sums"] = program.constant(sums, {0: Size("opening_tokens", 9)})
            self._inputs["owners"] = program.register(torch.int32, TOKENS)
            self._inputs["prompt_sizes"] = program.register(torch.int32, PROMPTS, 3)

    def prepare(self, job: Job) -> None:
        job.notes[self.name] = self._pass.pack(job.entries(self._prompts, self._many))

    def sample(self, job: Job) -> None:
        self._template.sample(job)
        _PoolingNode.prepare(self, job)

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        shape = self._pass.shape(batch := self._batch(jobs), padded)
        feed = self._pass.feed(batch, shape)
        if not self._mean:
            return feed
        owners = []
        sizes: list[tuple[int, int, int]] = []
        for packed in batch:
            first = len(sizes)
            owners.append(first + np.where(packed.owners < 0, shape.prompts, packed.owners))
            sizes += [(first, packed.reused, length) for length in packed.lengths]
        padding = 2 * shape.prompts
        feed[self._inputs["owners"]] = extended(np.concatenate(owners), shape.tokens, padding)
        feed[self._inputs["prompt_sizes"]] = extended(np.array(sizes), shape.prompts)
        return feed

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


class ScoreNode(_PoolingNode):
    def __init__(
        self,
        name: str,
        stage: Stage,
        node: schema.Score,
        model: Model,
        network: Network,
        template: TemplateNode,
    ) -> None:
        config, program = model.config, stage.program
        self._labels = head_labels(node, config, model.sentence, model.tokenizer, stage.spec)
        self._node, self._label = node, self._choose_label(name, node, stage)
        self._pad_id = config.pad_id if node.head == "classifier" and config.causal else None
        head = scoring_head(node, model, stage.spec)
        super().__init__(name, stage, model, network, template, head)

        self._bound = stage.spec.types[template.name].bound
        self._inputs["places"] = program.register(torch.int32, REQUESTS, ENTRIES)
        if node.features:
            self._inputs["features"] = program.register(torch.float32, PROMPTS, len(node.features))
        self._rows = program.register(torch.float32, PROMPTS, 2, len(self._labels))
        score = partial(heads.score_head, *self._settings, node.output, self._label)
        program.call(name, score, [self._rows, stage.make_numbers(name)], **self._inputs)
        self._pass.end_span()

    def _choose_label(self, name: str, node: schema.Score, stage: Stage) -> int:
        """A checkpoint's first label is often its negative one, so there is no default for it."""
        choices = ", ".join(self._labels)
        if node.label is not None:
            if node.label not in self._labels:
                raise SetupError(f"label: must be one of {choices}, not {node.label}")
            return self._labels.index(node.label)
        used = stage.spec.is_used(name) or stage.spec.is_used(f"{name}.logit")
        if used and node.head != "labels" and len(self._labels) > 1:
            raise SetupError(f"label: is missing; say which of {choices} is the score")
        return 0

    def prepare(self, job: Job) -> None:
        """transformers reads a decoder's classifier at the last token that is not padding."""
        prompts = list(job.entries(self._prompts, self._many))
        for i, prompt in enumerate(prompts):
            if prompt[-1] == self._pad_id:
                real = [at for at, token in enumerate(prompt) if token != self._pad_id]
                prompts[i] = prompt[: max(real, default=0) + 1]
        job.notes[self.name] = self._pass.pack(prompts)

    def feed(self, jobs: list[Job], padded: bool) -> Feed:
        batch, first, places = self._batch(jobs), 0, []
        for job, packed in zip(jobs, batch, strict=True):
            places.append(list(range(first, first + len(job.entries(self._prompts, self._many)))))
            first += len(packed.lengths)
        feed, shape = super().feed(jobs, padded), self._pass.shape(batch, padded)
        feed[self._inputs["places"]] = extended(as_table(places, -1, self._bound), shape.requests)
        if self._node.features:
            features = np.concatenate(list(map(self._features, jobs)))
            feed[self._inputs["features"]] = extended(features, shape.prompts)
        return feed

    def _features(self, job: Job) -> NDArray[np.float64]:
        """A sample has no features, and nor has the prompt that stands for an empty list."""
        table = np.zeros((len(job.notes[self.name].lengths), len(self._node.features)))
        for column, ref in enumerate(self._node.features if job.pipeline else ()):
            table[:, column] = job.values[ref] or 0
        return table

    def collect(self, jobs: list[Job], results: Results) -> None:
        for job, rows in self._rows_by_job(jobs, results):
            scores, logits = rows.unbind(1)
            ports = {"": scores[:, self._label], ".all": scores, ".logits": logits}
            for port, values in (ports | {".logit": self._log_odds(logits)}).items():
                job.give(self.name + port, values.tolist(), self._many)
            best = [self._labels[i] for i in logits.argmax(1).tolist()]
            job.give(f"{self.name}.label", best, self._many)

    def _log_odds(self, logits: Tensor) -> Tensor:
        own, others = logits[:, self._label], logits.clone()
        if len(self._labels) == 1 or self._node.output in ("sigmoid", "logit"):
            return own
        others[:, self._label] = -torch.inf
        return own - others.logsumexp(1)


class EmbedNode(_PoolingNode):
    def __init__(
        self,
        name: str,
        stage: Stage,
        node: schema.Embed,
        model: Model,
        network: Network,
        template: TemplateNode,
    ) -> None:
        head = embedding_head(node, model)
        super().__init__(name, stage, model, network, template, head)
        self._whole = head.width(model.config.layer.hidden)
        self._usual = min(model.sentence.dimensions or self._whole, self._whole)
        self.width = node.dimensions or self._usual
        if self.width > self._whole:
            raise SetupError(f"dimensions: is over the model's {self._whole}")
        self._rows = stage.program.register(torch.float32, PROMPTS, self._whole)
        embed = partial(heads.embedding_head, *self._settings)
        stage.program.call(name, embed, [self._rows], **self._inputs)
        self._pass.end_span()

    def prepare(self, job: Job) -> None:
        if self.setting(job, "dimensions") > self._whole:
            raise InvalidRequest("dimensions", f"is over the model's {self._whole}")
        super().prepare(job)

    def collect(self, jobs: list[Job], results: Results) -> None:
        for job, rows in self._rows_by_job(jobs, results):
            vectors = rows[:, : self.setting(job, "dimensions") or self._usual]
            vectors = F.normalize(vectors) if self.setting(job, "normalize") else vectors
            job.give(self.name, vectors.tolist(), self._many)
