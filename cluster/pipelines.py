"""A cluster's pipelines: those of its files, and the built-in ones that its settings ask for."""

from dataclasses import replace
from typing import Any

from volery.cluster.builtin import specs as builtin
from volery.cluster.builtin.source import Source, task_of
from volery.cluster.models import ClusterModels
from volery.cluster.settings import Settings
from volery.common.pipelines.files import read_pipelines
from volery.common.userfiles import blaming
from volery.protos.pipeline.spec import PipelineSpec

_ROLES = {"rerank": "reranker", "embed": "embedder", "classify": "classifier"}


def with_pipelines(
    settings: Settings, models: ClusterModels | None = None
) -> tuple[Settings, list[PipelineSpec]]:
    """A served model that reranks, embeds or classifies does not generate. With pipeline files,
    those say what it is for."""
    models = models or ClusterModels(settings)
    specs, served = read_pipelines(settings.pipelines), models.checkpoint(settings.model)
    tasks: list[str] = [settings.task]
    if settings.task == "pooling" or (settings.task == "auto" and not specs):
        has_role = settings.model in settings.roles.values()
        tasks = [task_of(Source(settings.model, served), has_role)]
        if settings.task == "pooling" and tasks == ["generate"]:
            tasks = ["embed"]
        if served.config.classifies and not served.config.causal and len(served.config.labels) == 2:
            tasks.append("classify")  # nothing says whether it takes one text or a pair
    roles: dict[str, Any] = {_ROLES[task]: settings.model for task in tasks if task in _ROLES}
    if roles or (settings.task == "auto" and not served.config.causal):
        roles |= settings.roles
        settings = replace(settings, **roles, pipelines_only=True)

    built = []
    for role, name in settings.roles.items():
        with blaming(settings.flag_of(name)):
            model, is_served = Source(name, models.checkpoint(name)), name == settings.model
            if role == "reranker":
                built.append(builtin.reranker(model, is_served, settings.rerank_prompt))
            else:
                write = builtin.embedder if role == "embedder" else builtin.classifier
                built.append(write(model, is_served))
    for spec in specs:
        if spec.name in settings.roles:
            raise spec.fault("name", f"{spec.name} is the name of a built-in pipeline")
    return settings, specs + built
