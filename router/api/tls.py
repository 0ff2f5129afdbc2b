"""The router's certificate, checked at start and given to both servers."""

import ssl
from pathlib import Path

import grpc

from volery.common.userfiles import read_bytes
from volery.protos.api.errors import SetupError
from volery.router.options import ApiOptions


def ssl_context(options: ApiOptions) -> ssl.SSLContext | None:
    """Raises SetupError for files that cannot be used."""
    if not options.tls_cert:
        return None
    context, name = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "tls_cert and tls_key"
    try:
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
        if options.tls_client_ca:
            context.verify_mode, name = ssl.CERT_REQUIRED, "tls_client_ca"
            context.load_verify_locations(options.tls_client_ca)
    except OSError as error:
        wanted = "must be PEM files that belong together and have no password"
        raise SetupError(f"{name} {wanted}: {error.strerror}") from error
    return context


def grpc_credentials(options: ApiOptions) -> grpc.ServerCredentials | None:
    if not (options.tls_cert and options.tls_key):
        return None
    pair = read_bytes(Path(options.tls_key)), read_bytes(Path(options.tls_cert))
    authority = read_bytes(Path(options.tls_client_ca)) if options.tls_client_ca else None
    return grpc.ssl_server_credentials([pair], authority, require_client_auth=bool(authority))
