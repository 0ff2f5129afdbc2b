"""The Python client. Importing it loads neither torch nor Ray.

The names below are public. The modules of this package are internal.
"""

from volery.client.aio import AsyncClient
from volery.client.errors import VoleryError
from volery.client.results import Choice, Completion, Status, WorkerStatus
from volery.client.sync import Client
from volery.protos.outputs import Logprob

__all__ = [
    "AsyncClient",
    "Choice",
    "Client",
    "Completion",
    "Logprob",
    "Status",
    "VoleryError",
    "WorkerStatus",
]
