"""A worker: the engine, the pipelines, the models, and the actor that puts them on a cluster.

The names below are public. The modules of this package are internal.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError
from volery.protos.api.outputs import Logprob, Output
from volery.protos.api.request import Adapter, Request
from volery.protos.api.sampling import SamplingParams
from volery.protos.pipeline.messages import PipelineResult
from volery.workers.options import EngineOptions

if TYPE_CHECKING:
    from volery.workers.engine.engine import Engine
    from volery.workers.pipelines.pipeline import Pipeline

__all__ = [
    "Adapter",
    "Engine",
    "EngineOptions",
    "GenerationFailed",
    "InvalidRequest",
    "Logprob",
    "Output",
    "Pipeline",
    "PipelineResult",
    "Request",
    "SamplingParams",
    "SetupError",
]


def __getattr__(name: str) -> Any:
    """Import these on first use: the options and the scheduler load without torch."""
    if module := {"Engine": "engine.engine", "Pipeline": "pipelines.pipeline"}.get(name):
        return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
