"""Tenants for a benchmark's own cluster."""

from collections import Counter

from volery.bench.harness.child import Child
from volery.client.connection import open_channel
from volery.client.requests import metadata
from volery.protos.admin_pb2 import AddTenantRequest, StatementRequest
from volery.protos.admin_pb2_grpc import AdminStub
from volery.protos.api.money import MICRO


def add_tenants(cluster: Child, count: int) -> dict[str, str]:
    """Each one's key. They have more credit than they can spend."""
    with open_channel(cluster.address) as channel:
        add, admin = AdminStub(channel).AddTenant, metadata(cluster.admin_key)
        requests = (AddTenantRequest(name=f"t{i}", balance=10**6 * MICRO) for i in range(count))
        return {x.name: add(x, metadata=admin).new_key for x in requests}


def charges(cluster: Child, tenant: str) -> Counter[str]:
    """What the ledger has taken for each request id, in micro-credits."""
    taken: Counter[str] = Counter()
    with open_channel(cluster.address) as channel:
        request, admin = StatementRequest(name=tenant), metadata(cluster.admin_key)
        for page in AdminStub(channel).Statement(request, metadata=admin):
            for entry in page.entries:
                if entry.kind in ("charge", "refund"):
                    taken[entry.label] -= entry.amount
    return taken
