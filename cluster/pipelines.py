"""A cluster's pipelines: those of its files, and the built-in ones that its settings ask for."""

from collections.abc import Mapping
from dataclasses import replace

from volery.cluster.settings import Settings
from volery.common.pipelines import builtin
from volery.common.pipelines.files import read_pipelines
from volery.common.userfiles import blaming
from volery.protos.pipeline.spec import PipelineSpec


def with_pipelines(
    settings: Settings, pins: Mapping[str, str] | None = None, chat_template: str | None = None
) -> tuple[Settings, list[PipelineSpec]]:
    """A served model that reranks or embeds does nothing else. With pipeline files, those say what
    it is for. `pins` name each model's files, and `chat_template` is the served model's."""

    def source(name: str) -> builtin.Source:
        own_template = chat_template if name == settings.model else None
        return builtin.Source(name, (pins or {}).get(name), own_template)

    specs, task = read_pipelines(settings.pipelines), settings.task
    if task == "auto" and not specs:
        has_role = settings.model in (settings.reranker, settings.embedder)
        task = builtin.task_of(source(settings.model), has_role)
    if task == "rerank":
        settings = replace(
            settings, reranker=settings.reranker or settings.model, pipelines_only=True
        )
    elif task == "embed":
        settings = replace(
            settings, embedder=settings.embedder or settings.model, pipelines_only=True
        )

    built = []
    if name := settings.reranker:
        with blaming(settings.flag_of(name)):
            built += [
                builtin.reranker(source(name), name == settings.model, settings.rerank_prompt)
            ]
    if name := settings.embedder:
        with blaming(settings.flag_of(name)):
            built += [builtin.embedder(source(name), name == settings.model)]
    for spec in specs:
        if any(spec.name == other.name for other in built):
            raise spec.fault("name", f"{spec.name} is the name of a built-in pipeline")
    return settings, specs + built
