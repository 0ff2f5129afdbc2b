"""Embeds a catalogue's items for a `nearest` node, with the model that embeds its queries."""

import math
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from volery.common.pipelines.catalogue import Rows
from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError
from volery.protos.pipeline import schema
from volery.protos.pipeline.schema import Placeholder
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.pipeline.types import Type
from volery.workers.models.loader import Model
from volery.workers.models.network import Network
from volery.workers.pipelines.catalogues.catalogue import Catalogue
from volery.workers.pipelines.catalogues.disk_cache import cached_vectors
from volery.workers.pipelines.catalogues.table import Arrays
from volery.workers.pipelines.catalogues.vectors import Vectors
from volery.workers.pipelines.job import Job
from volery.workers.pipelines.nodes.base import Stage
from volery.workers.pipelines.nodes.scoring import EmbedNode
from volery.workers.pipelines.nodes.template import TemplateNode, as_text
from volery.workers.pipelines.runner import StageRunner
from volery.workers.pipelines.runtime.eager import EagerRuntime
from volery.workers.pipelines.runtime.program import Program

_BATCH_ITEMS, _BATCH_TOKENS = 128, 4096


class ItemEmbedder:
    """An Indexer. It has buffers of its own, so the pipeline serves meanwhile."""

    def __init__(
        self, spec: PipelineSpec, node: schema.Nearest, model: Model, network: Network
    ) -> None:
        self._model, self._network = model, network
        self._item = spec.catalogues[str(node.catalogue)].item
        self._pieces = schema.split_template(str(node.text))
        most = node.max_tokens or model.sentence.token_limit(model.config.pipeline_context)
        if most > model.config.pipeline_context:
            raise SetupError(f"max_tokens: is over the model's {model.config.pipeline_context}")
        embed = spec.nodes[node.vector]
        assert isinstance(embed, schema.Embed)
        self._template = schema.Template(text=["{text}"], max_tokens=most, truncate=["text"])
        self._embed = replace(embed, prompt="prompt", model=None, per_request={})
        self._spec = replace(
            spec,
            max_batch=_BATCH_ITEMS,
            inputs={},
            nodes={"prompt": self._template, "vector": self._embed},
            types={"text": Type("text"), "prompt": Type("prompt"), "vector": Type("vector")},
        )
        arithmetic = network.kernels.dtype, network.layers[0].has_fp8, network.adapter
        self._purpose = model.fingerprint, arithmetic, self._template, self._embed

    @property
    def index_key(self) -> object:
        return (self._purpose, self._pieces) if self._model.fingerprint else None

    def index_arrays(self, rows: Rows) -> Arrays:
        columns = rows.fields | {self._item: rows.items}
        texts = [
            "".join(
                as_text(columns[x.ref][row]) if isinstance(x, Placeholder) else x
                for x in self._pieces
            )
            for row in range(len(rows.items))
        ]
        stage = Stage(self._spec, Program(self._network.kernels.device), _BATCH_TOKENS)
        template = TemplateNode("prompt", self._spec, self._template, self._model)
        embed = EmbedNode("vector", stage, self._embed, self._model, self._network, template)
        stage.nodes += template, embed
        run = partial(_embed_texts, StageRunner(stage, EagerRuntime(stage.program)))
        try:
            cacheable = self._model.fingerprint
            return {
                "vectors": cached_vectors(self._purpose, texts, run) if cacheable else run(texts)
            }
        except (InvalidRequest, GenerationFailed) as error:
            raise SetupError(f"{rows.source}: an item cannot be embedded ({error})") from error

    def open_index(self, arrays: Arrays) -> Vectors:
        return Vectors.of(arrays["vectors"].to(self._network.kernels.device))


def _embed_texts(runner: StageRunner, texts: list[str]) -> Tensor:
    catalogues: dict[str, Catalogue] = {}  # jobs share a run only if they share their catalogues
    jobs, done = [Job("", None, {"text": text}, catalogues) for text in texts], 0
    for job in jobs:
        runner.stage.prepare(job)
    while batch := runner.stage.first_batch(jobs[done : done + _BATCH_ITEMS]):
        runner.start(batch)
        run = runner.advance(batch, math.inf)
        assert run
        runner.collect(batch, run)
        done += len(batch)
    if error := next((job.error for job in jobs if job.error), None):
        raise error
    return torch.tensor([job.values["vector"] for job in jobs])
