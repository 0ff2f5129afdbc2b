"""All that one worker holds on its device: an engine, pipelines, or both."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from volery.protos.api.request import KvPeer
from volery.protos.api.sampling import ModelLimits
from volery.protos.pipeline.messages import PipelineState
from volery.protos.pipeline.spec import PipelineSpec
from volery.protos.wire.frames import Load, Place, Welcome
from volery.workers.distributed.group import TensorParallelGroup
from volery.workers.engine.engine import Engine
from volery.workers.engine.execution.transfers import Transfers
from volery.workers.models.cache import ModelCache
from volery.workers.models.loader import load_model
from volery.workers.models.network import Network
from volery.workers.options import CompileMode, EngineOptions
from volery.workers.pipelines.pipeline import Pipeline
from volery.workers.pipelines.runtime.build import CHILD_BYTES
from volery.workers.serving.pipeline_loader import PipelineLoader


@dataclass(frozen=True)
class Replica:
    network: Network  # of the served model
    engine: Engine | None
    step_tokens: int
    pipelines: dict[str, Pipeline] = field(default_factory=dict)  # updates change it
    loader: PipelineLoader | None = None  # a rank has none

    @property
    def transfers(self) -> Transfers | None:
        return self.engine.transfers if self.engine else None

    def describe(self, peer: KvPeer | None = None) -> Welcome:
        engine, kernels, transfers = self.engine, self.network.kernels, self.transfers
        return Welcome(
            peer=peer,
            host_kv_tokens=transfers.tokens(Place.HOST) if transfers else 0,
            disk_kv_tokens=transfers.tokens(Place.DISK) if transfers else 0,
            resume_blocks=engine.scheduler.blocks.resume_blocks if engine else 0,
            pid=os.getpid(),
            device=kernels.device.type,
            kernels=kernels.name,
            block_size=engine.options.block_size if engine else 1,
            step_tokens=self.step_tokens,
            batching=engine.options.batching if engine else "",
            limits=engine.limits if engine else ModelLimits(self.network.config.vocab_size, 0, 0),
            pipelines=self.pipeline_states(),
        )

    def pipeline_states(self) -> dict[str, PipelineState]:
        return {name: pipeline.state for name, pipeline in self.pipelines.items()}

    def kv_use(self, load: Load) -> float:
        if not (engine := self.engine):
            return 0
        return load.kv_blocks_in_use * engine.options.block_size / engine.limits.kv_tokens


def load_replica(
    model: str,
    options: EngineOptions,
    specs: Sequence[PipelineSpec] = (),
    *,
    pipelines_only: bool = False,
    compile: CompileMode = "off",
    share: float = 1,
    tp_group: TensorParallelGroup | None = None,
    pins: Mapping[str, str] | None = None,
) -> Replica:
    """The pipelines come first, since the KV pool takes what memory they leave."""
    loaded = {model: load_model(model, options, tp_group)} if tp_group else None
    model_cache = ModelCache(model, options, loaded, pins)
    served = model_cache.get()
    pipelines = {spec.name: Pipeline(spec, model_cache) for spec in specs}
    loader = PipelineLoader(model_cache, {spec.name: spec for spec in specs}, compile)
    for pipeline in pipelines.values():
        loader.start_build(pipeline)
    budget = options.step_tokens(served.network.on_gpu)
    if pipelines_only:
        return Replica(served.network, None, budget, pipelines, loader)
    spare = max((pipeline.scratch_bytes for pipeline in pipelines.values()), default=0)
    spare += sum(pipeline.graph_bytes for pipeline in pipelines.values())
    if not served.network.on_gpu:  # pages count as taken only once they are used
        spare += sum(pipeline.buffer_bytes for pipeline in pipelines.values())
    elif any(pipeline.state.build.phase == "building" for pipeline in pipelines.values()):
        spare += CHILD_BYTES
    engine = Engine(served.decoder, served.vocabulary, options, share, spare)
    _ = engine.grammars.tokenizer
    return Replica(served.decoder, engine, budget, pipelines, None if tp_group else loader)
