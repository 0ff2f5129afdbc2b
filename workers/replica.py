"""All that one worker holds on its device: an engine, pipelines, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.engine.engine import Engine
from volery.workers.engine.options import CompileMode, EngineOptions
from volery.workers.engine.startup import load_model, step_tokens
from volery.workers.gang import Gang
from volery.workers.models.decoder import Decoder
from volery.workers.pipelines.pipeline import Pipeline
from volery.workers.pipelines.runtime.build import CHILD_BYTES
from volery.workers.pipelines.shelf import ModelShelf


@dataclass(frozen=True)
class Replica:
    decoder: Decoder  # of the served model
    engine: Engine | None
    step_tokens: int
    pipelines: dict[str, Pipeline] = field(default_factory=dict)


def load_replica(
    model: str,
    options: EngineOptions,
    specs: Sequence[PipelineSpec] = (),
    *,
    pipelines_only: bool = False,
    compile: CompileMode = "off",
    share: float = 1,
    gang: Gang | None = None,
    pins: Mapping[str, str] | None = None,
) -> Replica:
    """The pipelines come first, since the KV pool takes what memory they leave."""
    loaded = {model: load_model(model, options, gang)} if gang else None
    shelf = ModelShelf(model, options, loaded, pins)
    served = shelf.get()
    pipelines = {spec.name: Pipeline(spec, shelf) for spec in specs}
    for pipeline in pipelines.values():
        if compile != "off":
            pipeline.forms.start_build(background=compile == "background")
    budget = step_tokens(options, served.decoder.kernels.device)
    if pipelines_only:
        return Replica(served.decoder, None, budget, pipelines)
    spare = max((pipeline.scratch_bytes for pipeline in pipelines.values()), default=0)
    spare += sum(pipeline.graph_bytes for pipeline in pipelines.values())
    if served.decoder.kernels.device.type == "cpu":  # pages count as taken only once they are used
        spare += sum(pipeline.buffer_bytes for pipeline in pipelines.values())
    elif any(pipeline.state.build.phase == "building" for pipeline in pipelines.values()):
        spare += CHILD_BYTES
    engine = Engine(served.decoder, served.vocabulary, options, share, spare)
    _ = engine.grammars.tokenizer
    return Replica(served.decoder, engine, budget, pipelines)
