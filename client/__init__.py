"""The Python client. It needs only gRPC and protobuf.

The names below are public. The modules of this package are internal.
"""

from volery.client.aio import AsyncClient
from volery.client.connection import Tls
from volery.client.errors import VoleryError
from volery.client.results import (
    Build,
    Catalogue,
    Choice,
    Completion,
    ModelStatus,
    PipelineInfo,
    PipelineReplica,
    RouterStatus,
    Status,
    WorkerStatus,
)
from volery.client.sync import Client
from volery.protos.api.money import Charge
from volery.protos.api.outputs import Logprob
from volery.protos.pipeline.messages import PipelineResult

__all__ = [
    "AsyncClient",
    "Build",
    "Catalogue",
    "Charge",
    "Choice",
    "Client",
    "Completion",
    "Logprob",
    "ModelStatus",
    "PipelineInfo",
    "PipelineReplica",
    "PipelineResult",
    "RouterStatus",
    "Status",
    "Tls",
    "VoleryError",
    "WorkerStatus",
]
