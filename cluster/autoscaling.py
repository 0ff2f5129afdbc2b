"""The policy that Serve's controller runs. Serve adds the bounds and the delays."""

import math
from typing import Any


class WorkerPolicy:
    """Enough workers to hold both the open requests and the KV in use at their targets.

    Serve does not see the requests, which bypass it. Each worker reports its own, with those that
    wait for it in the routers. The running ones count too: by its queue alone, a cluster of just
    the right size would look idle. From zero, Serve starts a worker for a router's waiting call.
    """

    def __init__(self, target_requests: int, target_kv_use: float) -> None:
        self._targets = {"open_requests": target_requests, "kv_use": target_kv_use}

    def __call__(self, context: Any) -> tuple[int, dict[str, Any]]:
        reports = context.aggregated_metrics or {}
        if not all(reports.get(name) for name in self._targets):
            return context.target_num_replicas, {}
        needed = (sum(reports[name].values()) / x for name, x in self._targets.items())
        return math.ceil(max(needed)), {}
