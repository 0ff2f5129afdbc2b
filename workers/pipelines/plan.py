"""Makes a pipeline's nodes, and sorts them into stages.

A stage is some work on the host (templates, lookups, packing), then one tensor program. A node goes
in the first stage that it can: a new stage begins only where the host needs a tensor node's result.
"""

import logging
from collections.abc import Mapping

import torch

from volery.common.userfiles import blaming
from volery.kernels.checks import check_fp8_kernels
from volery.kernels.reference import has_fp8
from volery.protos.api.errors import SetupError
from volery.protos.api.request import Adapter
from volery.protos.pipeline import schema
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.pipeline.types import reads, source_of
from volery.workers.models.adapters.bank import with_adapter
from volery.workers.models.adapters.files import AdapterWeights, read_adapter
from volery.workers.models.cache import ModelCache
from volery.workers.models.config import ModelConfig
from volery.workers.models.decoder import Decoder
from volery.workers.models.loader import Model, choose_device
from volery.workers.models.network import Network
from volery.workers.options import MOST_LORA_RANK
from volery.workers.pipelines.catalogues.catalogue import Indexer
from volery.workers.pipelines.item_embedder import ItemEmbedder
from volery.workers.pipelines.nodes.base import Node, Stage, TensorNode
from volery.workers.pipelines.nodes.beam import BeamNode
from volery.workers.pipelines.nodes.expressions import FilterNode, FormulaNode
from volery.workers.pipelines.nodes.lists import LookupNode, SumNode, TopKNode
from volery.workers.pipelines.nodes.nearest import NearestNode
from volery.workers.pipelines.nodes.prefill import BLOCK
from volery.workers.pipelines.nodes.python import PythonNode
from volery.workers.pipelines.nodes.scoring import EmbedNode, ScoreNode
from volery.workers.pipelines.nodes.template import TemplateNode
from volery.workers.pipelines.runtime.program import Program

logger = logging.getLogger(__name__)


class Planner:
    def __init__(
        self, spec: PipelineSpec, model_cache: ModelCache, emulate_fp8: bool = False
    ) -> None:
        """With `emulate_fp8`, a device that has no FP8 computes as one that has would, slowly."""
        self._spec, self._model_cache, self._emulate_fp8 = spec, model_cache, emulate_fp8
        self.device = choose_device(model_cache.options)
        self.stages: list[Stage] = []
        self.nodes: dict[str, Node] = {}
        self.networks: dict[str, Network] = {}  # by node
        self.indexers: dict[str, dict[str, Indexer]] = {name: {} for name in spec.catalogues}
        self._models: dict[str | None, Model] = {}  # the cache keeps only those that are held
        levels = dict.fromkeys(spec.inputs, 0)
        for name, node in spec.nodes.items():
            levels[name] = level = max(
                (levels[source_of(x)] + self._must_wait(node, x, levels) for _, x in reads(node)),
                default=0,
            )
            if level == len(self.stages):
                budget = model_cache.options.step_tokens(self.device.type == "cuda")
                self.stages.append(Stage(spec, Program(self.device), budget, self._kv_dtype()))
            try:
                self.nodes[name] = self._make(name, node, self.stages[level])
            except SetupError as error:
                raise SetupError(f"{spec.file}: nodes.{name}.{error}") from error
            self.stages[level].nodes.append(self.nodes[name])
        for stage in self.stages:
            stage.program.assign_streams([x.name for x in stage.nodes if x.name in self.networks])
        busy = [number for number, stage in enumerate(self.stages) if stage.tensor_nodes]
        self.last_tensor_stage = max(busy, default=None)

    @property
    def can_be_captured(self) -> bool:
        return all(network.kernels.own_attention for network in self.networks.values())

    @property
    def scratch_side_by_side(self) -> int:
        """Each stream keeps the most memory that it has used, in any stage."""
        most: dict[int, int] = {}
        for stage in self.stages:
            for node in stage.tensor_nodes:
                stream = stage.program.streams.get(node.name, 0)
                most[stream] = max(most.get(stream, 0), node.scratch_bytes)
        return sum(most.values())

    def _must_wait(self, node: schema.NodeSpec, ref: str, levels: Mapping[str, int]) -> bool:
        """Whether it can have the value only after the stage that makes it."""
        if not isinstance(self.nodes.get(source := source_of(ref)), TensorNode):
            return False
        if not isinstance(node, schema.Sum | schema.TopK):
            return True
        return self._spec.types[ref].item == "number" and not self.stages[levels[source]].has(ref)

    def _make(self, name: str, node: schema.NodeSpec, stage: Stage) -> Node:
        match node:
            case schema.Template():
                reader = next(iter(self._spec.readers(name).values()))
                return TemplateNode(
                    name, self._spec, node, self._model(getattr(reader, "model", None))
                )
            case schema.Lookup():
                return LookupNode(name, self._spec, node)
            case schema.Filter():
                return FilterNode(name, self._spec, node)
            case schema.Formula():
                return FormulaNode(name, self._spec, node)
            case schema.Python():
                return PythonNode(name, self._spec, node)
            case schema.Nearest():
                if node.text:
                    embed = self._spec.nodes[node.vector]
                    model = self._model(getattr(embed, "model", None))
                    embedder = ItemEmbedder(self._spec, node, model, self.networks[node.vector])
                    self.indexers[str(node.catalogue)][name] = embedder
                return NearestNode(name, stage, node)
            case schema.Sum():
                return SumNode(name, stage, node)
            case schema.TopK():
                return TopKNode(name, stage, node)

        model, template = self._model(node.model), self.nodes[node.prompt]
        assert isinstance(template, TemplateNode)
        check_model_fits(self._spec, node, model.config, model.quantization)
        self.networks[name] = network = self._network(name, node, model)
        match node:
            case schema.Score():
                return ScoreNode(name, stage, node, model, network, template)
            case schema.Embed():
                return EmbedNode(name, stage, node, model, network, template)
        assert isinstance(network, Decoder)
        beam = BeamNode(name, stage, node, model, network, template)
        if node.catalogue:
            self.indexers[node.catalogue][name] = beam
        return beam

    def _kv_dtype(self) -> torch.dtype | None:
        """Its caches are small, so it has no use for 8 bits."""
        rounds = self._model_cache.options.kv_dtype != "auto" and self.device.type == "cpu"
        return torch.float16 if rounds else None

    def _model(self, name: str | None) -> Model:
        if name not in self._models:
            with blaming("model: "):
                self._models[name] = self._model_cache.get(name)
        return self._models[name]

    def _network(self, name: str, node: schema.ModelNode, model: Model) -> Network:
        if node.adapter:
            source = self._model_cache.pins.get(node.adapter, node.adapter)
            return with_adapter(model.network, node_adapter(source, model.config)[1])
        if node.precision == "full":
            return model.network
        if not self._emulate_fp8 and (lack := _lack_of_fp8(model.network)):
            logger.warning(
                "FALLING BACK to full precision for node %s of %s: %s", name, self._spec.name, lack
            )
            return model.network
        return model.fp8_mlp_network if node.precision == "fp8" else model.fp8_network


def check_model_fits(
    spec: PipelineSpec, node: schema.ModelNode, config: ModelConfig, quantization: str | None
) -> None:
    """Raises SetupError, with a message that starts with the key at fault."""
    template = spec.nodes[node.prompt]
    assert isinstance(template, schema.Template)
    if (length := template.max_tokens + getattr(node, "steps", 0)) > config.usual_context:
        raise SetupError(
            f"prompt: the bounds allow {length} tokens, and the model's context is "
            f"{config.usual_context}"
        )
    if node.adapter and node.precision != "full":
        raise SetupError(f"adapter: cannot be combined with precision {node.precision}")
    if quantization and node.precision != "full":
        raise SetupError(f"precision: the model's weights are {quantization} already")
    if isinstance(node, schema.Beam) and not config.generates:
        raise SetupError(f"model: a {config.architecture} cannot generate")
    if isinstance(node, schema.Beam) and config.suppressed_ids and not node.catalogue:
        raise SetupError("model: it has suppress_tokens, so its beams need a catalogue")
    # A node computes its prompts' shared tokens once, and lets each prompt skip the others' keys.
    if config.is_recurrent:
        raise SetupError(
            f"model: a {config.architecture} has recurrent layers, which pipelines do not run"
        )
    if any(x.kv_from is not None or x.token_input for x in config.layers):
        raise SetupError(
            f"model: this {config.architecture} shares KV between layers or has per-layer "
            "embeddings, which pipelines do not run"
        )
    if 0 < config.window < length:
        raise SetupError(
            f"prompt: the bounds allow {length} tokens, and in a pipeline they must fit "
            f"the model's sliding_window of {config.window}"
        )


def node_adapter(source: str, config: ModelConfig) -> tuple[Adapter, AdapterWeights]:
    with blaming("adapter: "):
        return read_adapter(source, config, MOST_LORA_RANK)


def _lack_of_fp8(network: Network) -> str | None:
    """torch's form of a failed kernel would be slower than full precision, so none stands in."""
    kernels, c = network.kernels, network.config
    if not has_fp8(kernels.device):
        return "this device has no FP8"
    if any(layer.experts for layer in c.layers):
        return "experts have no FP8 form"
    if any(size % 16 for size in (c.layer.hidden, c.layer.intermediate, c.layer.head_dim)):
        return "FP8 needs sizes that are multiples of 16"
    for result in check_fp8_kernels(kernels, c.kernel_shapes(BLOCK)[-1]):
        if result.problem:
            return f"the {result.kernel} kernel failed its check ({result.problem})"
    return None
