"""Keeps calls to this machine away from the user's proxy, whose loopback is its own. Internal."""

import ipaddress
import os
import re
from urllib.parse import urlsplit

_LOOPBACK_HOSTS = "localhost", "127.0.0.1", "::1"
_PROXY_VARIABLES = {"http_proxy", "https_proxy", "grpc_proxy", "all_proxy"}
_GRPC_SCHEME = re.compile(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?")


def is_local(address: str) -> bool:
    """Whether a URL or a gRPC target names loopback. No name is looked up."""
    location = _GRPC_SCHEME.sub("", address)
    try:
        host = urlsplit(location if "://" in location else f"//{location}").hostname or ""
        if f".{host}".removesuffix(".").endswith(".localhost"):
            return True
        number = ipaddress.ip_address(host)
    except ValueError:
        return False
    number = getattr(number, "ipv4_mapped", None) or number
    return number.is_loopback or number.is_unspecified  # a call to 0.0.0.0 goes to loopback


def exempt_loopback() -> None:
    """Add loopback to this process's `no_proxy`, for the connections that libraries open."""
    if not any(name.lower() in _PROXY_VARIABLES for name in os.environ):
        return
    # Libraries differ in the spelling that they read, so each spelling gets the user's list.
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY", "")
    for name in ("no_proxy", "NO_PROXY", "no_grpc_proxy"):
        listed = os.environ.get(name) or given
        if listed == "*" and name != "no_grpc_proxy":  # only gRPC does not read it as every host
            continue
        os.environ[name] = ",".join(
            dict.fromkeys(filter(None, [*listed.split(","), *_LOOPBACK_HOSTS]))
        )
