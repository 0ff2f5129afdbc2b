"""The router's settings. The cluster's settings, flags and YAML keys extend these."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from volery.common.options import Options, setting
from volery.common.text.formats import CALL_FORMATS, REASONING_FORMATS, choose_formats
from volery.protos.api.address import DEFAULT_GRPC_PORT, DEFAULT_HOST, DEFAULT_HTTP_PORT
from volery.protos.api.errors import SetupError

MAX_API_KEYS = 1024
PlacementName = Literal["prefix", "round-robin", "least-loaded"]
_REASONING = "auto", *REASONING_FORMATS, "none"
_TOOL_FORMATS = "auto", *CALL_FORMATS, "none"
_HOST = r"([\w.-]{1,253}|\[[\da-fA-F:.]+\])(:\d{1,5})?"
_COLLECTORS = {  # by protocol: the addresses that it takes, and those in words
    "grpc": (
        rf"((grpc|grpcs|http|https)://)?{_HOST}/?",
        "grpc://HOST:PORT, or https:// for TLS, while OTEL_EXPORTER_OTLP_TRACES_PROTOCOL is grpc",
    ),
    "http/protobuf": (rf"https?://{_HOST}(/\S{{0,2000}})?", "an http:// or https:// URL"),
}


@dataclass(frozen=True, kw_only=True)
class RouterOptions(Options):
    placement: PlacementName = setting("prefix", "how a request's worker is chosen")
    round_size: int = setting(128, "how many sequences a worker is handed at once")
    admission: Literal["auction", "prefix", "fcfs"] = setting(
        "auction", "a round's order: by prefix and bid, by prefix alone, or by arrival"
    )
    lift_resident: bool = setting(True, "let bids split a group whose prefix is already cached")
    pin_fraction: float = setting(0.5, "most of a worker's pool that a round may pin for that")
    max_queue: int = setting(4096, "most requests in the router's queue for each worker")
    max_queue_tokens: int = setting(4 << 20, "most prompt tokens in that queue")
    tenant_share: float = setting(
        0.5, "most of a queue, or of the router, that one tenant may hold"
    )
    max_moves: int = setting(2, "how often a request moves from a dead worker with no new token")
    worker_wait_s: float = setting(120.0, "how long a request waits while no worker can take it")
    heartbeat_limit_s: float = setting(10.0, "a worker that is silent for so long is lost")
    require_keys: bool = setting(False, "refuse calls with no key even while there are no tenants")
    api_key_digests: tuple[str, ...] = setting(
        (), "keys that let a caller in as no tenant; --api-key KEY... takes the keys themselves"
    )
    reasoning: str = setting(
        "auto",
        f"how a reply sets off reasoning: {', '.join(_REASONING)}; auto goes by the template",
    )
    tool_format: str = setting("auto", f"how it calls tools: {', '.join(_TOOL_FORMATS)}")
    model_sampling_defaults: bool = setting(
        False, "take the sampling parameters that a request leaves out from generation_config.json"
    )
    log_requests: bool = setting(True, "write a line for each request to the router's log")
    response_store_mb: int = setting(
        256, "MiB of each tenant's latest /v1/responses that the ledger keeps; 0 keeps none"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(round_size=1, max_queue=1, max_queue_tokens=1)
        self._at_least(max_moves=0, worker_wait_s=0, heartbeat_limit_s=2)
        self._require("response_store_mb", 0 <= self.response_store_mb <= 1 << 24, "from 0 to 2^24")
        digests = self.api_key_digests
        if len(digests) > MAX_API_KEYS or not all(re.fullmatch("[0-9a-f]{64}", x) for x in digests):
            # They are not shown, as they may be the keys.
            raise SetupError(f"api_key_digests must be up to {MAX_API_KEYS:,} SHA-256 hex digests")
        self._fraction("pin_fraction")
        self._fraction("tenant_share")
        for name, known in (("reasoning", _REASONING), ("tool_format", _TOOL_FORMATS)):
            self._require(name, getattr(self, name) in known, f"one of {', '.join(known)}")
        choose_formats("", self.tool_format, self.reasoning)  # some pairs cannot work together


@dataclass(frozen=True, kw_only=True)
class ApiOptions(Options):
    host: str = setting(DEFAULT_HOST, "address that the router listens on")
    grpc_port: int = setting(DEFAULT_GRPC_PORT, "0 takes a free port")
    http_port: int = setting(DEFAULT_HTTP_PORT, "of the OpenAI-compatible API; 0 takes a free port")
    tls_cert: str | None = setting(None, "a PEM certificate chain, for TLS on both ports")
    tls_key: str | None = setting(None, "its PEM private key")
    tls_client_ca: str | None = setting(None, "clients need a certificate from this PEM authority")
    drain_s: float = setting(30.0, "how long a router or a worker that stops may finish its work")
    otlp_traces_endpoint: str | None = setting(
        None, "send OpenTelemetry traces to this collector, such as grpc://localhost:4317"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("host", bool(self.host), "an address")
        for port in ("grpc_port", "http_port"):
            self._require(port, 0 <= getattr(self, port) < 65536, "from 0 to 65535")
        self._require(
            "http_port", self.http_port != self.grpc_port or not self.http_port, "its own"
        )
        self._require("drain_s", 0 <= self.drain_s <= 86_400, "from 0 to 86400")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise SetupError("TLS needs both tls_cert and tls_key")
        if self.otlp_traces_endpoint:
            pattern, rule = _COLLECTORS[otlp_protocol()]
            fits = re.fullmatch(pattern, self.otlp_traces_endpoint)
            self._require("otlp_traces_endpoint", bool(fits), rule)


def otlp_protocol() -> str:
    """With neither of OpenTelemetry's variables it is gRPC, as in vLLM."""
    for name in ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL"):
        if protocol := os.environ.get(name):
            if protocol not in _COLLECTORS:
                raise SetupError(f"{name} must be {' or '.join(_COLLECTORS)}, not {protocol!r}")
            return protocol
    return "grpc"
