"""A cluster's pipelines: those of its files, and the built-in ones that its settings ask for."""

from dataclasses import replace

from volery.cluster.settings import Settings
from volery.protos.pipeline import builtin
from volery.protos.pipeline.spec import PipelineSpec, read_pipelines


def with_pipelines(settings: Settings) -> tuple[Settings, list[PipelineSpec]]:
    """A served model that reranks or embeds does nothing else. With pipeline files, those say what
    it is for."""
    specs, task = read_pipelines(settings.pipelines), settings.task
    if task == "auto":
        task = "generate" if specs else builtin.task_of(settings.model)
    if task == "rerank":
        settings = replace(
            settings, reranker=settings.reranker or settings.model, pipelines_only=True
        )
    elif task == "embed":
        settings = replace(
            settings, embedder=settings.embedder or settings.model, pipelines_only=True
        )
    for model, make in (
        (settings.reranker, builtin.reranker),
        (settings.embedder, builtin.embedder),
    ):
        if model:
            spec = make(model, served=model == settings.model)
            if taken := next((other for other in specs if other.name == spec.name), None):
                raise taken.fault("name", f"{spec.name} is the name of a built-in pipeline")
            specs.append(spec)
    return settings, specs
