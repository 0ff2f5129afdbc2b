"""Where a router listens unless it is told otherwise, and how an address is written."""

DEFAULT_HOST = "127.0.0.1"
DEFAULT_GRPC_PORT = 50051
DEFAULT_HTTP_PORT = 8000


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


DEFAULT_ADDRESS = join_address(DEFAULT_HOST, DEFAULT_GRPC_PORT)


def reachable_host(host: str) -> str:
    """Where this machine reaches a server of its own that listens on `host`."""
    return {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
