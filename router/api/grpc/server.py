"""grpc.aio on the router's own event loop, with health and reflection."""

import asyncio

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from volery.protos import admin_pb2
from volery.protos import volery_pb2 as pb
from volery.protos.admin_pb2_grpc import add_AdminServicer_to_server
from volery.protos.api.address import join_address
from volery.protos.api.errors import SetupError
from volery.protos.volery_pb2_grpc import add_VoleryServicer_to_server
from volery.router.api.grpc.admin import AdminService
from volery.router.api.grpc.reading import GuardedReading
from volery.router.api.grpc.service import VoleryService
from volery.router.api.tls import grpc_credentials
from volery.router.core import Router
from volery.router.limits.buffers import SILENCE_S
from volery.router.limits.sizes import MAX_REQUEST_BYTES
from volery.router.options import ApiOptions

SERVICE = pb.DESCRIPTOR.services_by_name["Volery"].full_name

ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name


class GrpcServer:
    def __init__(self, router: Router, options: ApiOptions) -> None:
        self._models, self._health = router.models, health.aio.HealthServicer()
        self._server = server = grpc.aio.server(
            interceptors=[GuardedReading(router)],
            options=[
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                ("grpc.server_handshake_timeout_ms", int(1000 * SILENCE_S)),
            ],
        )
        add_VoleryServicer_to_server(VoleryService(router), server)
        add_AdminServicer_to_server(AdminService(router), server)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            [SERVICE, ADMIN_SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server
        )
        address = join_address(options.host, options.grpc_port)
        try:
            if credentials := grpc_credentials(options):
                self.port = server.add_secure_port(address, credentials)
            else:
                self.port = server.add_insecure_port(address)
        except RuntimeError as error:
            raise SetupError(f"cannot listen on {address}") from error

    async def start(self) -> None:
        self._reporting = asyncio.create_task(self._report_health())
        await self._server.start()

    async def stop(self, grace_s: float) -> None:
        await self._server.stop(grace_s)
        self._reporting.cancel()

    async def _report_health(self) -> None:
        models, states = self._models, health_pb2.HealthCheckResponse
        while True:
            models.changed.clear()
            ready = models.ready
            for name in ("", SERVICE):
                await self._health.set(name, states.SERVING if ready else states.NOT_SERVING)
            await models.changed.wait()
