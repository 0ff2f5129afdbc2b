"""The faults that can be found in seconds, before anything is deployed."""

import contextlib
import ipaddress

from volery.cluster.home import admin_key, ledger_location
from volery.cluster.pipelines import with_pipelines
from volery.cluster.settings import Settings
from volery.protos.checkpoint import find_model
from volery.protos.errors import SetupError, Unavailable
from volery.protos.pipeline.spec import PipelineSpec


def preflight(settings: Settings) -> tuple[Settings, list[PipelineSpec]]:
    """Returns what `with_pipelines` does. Raises SetupError. It reads no weights."""
    _check_ledger(settings)
    settings, pipelines = with_pipelines(settings)
    _check_model(settings)
    return settings, pipelines


def _check_ledger(settings: Settings) -> None:
    """This also makes the ledger and the admin key, or brings the ledger up to date."""
    from volery.router.accounts.database import Database
    from volery.router.accounts.ledger import read_tenants

    admin_key(create=True)
    try:
        with (
            contextlib.closing(Database(ledger_location(settings.ledger, settings.name))) as ledger,
            ledger.transaction() as db,
        ):
            guarded = read_tenants(db) or settings.tls_client_ca or settings.allow_no_keys
    except Unavailable as error:
        raise SetupError(f"cannot open {error}") from error
    if not (guarded or settings.require_keys or _is_loopback(settings.host)):
        raise SetupError(
            f"anyone who reaches {settings.host} could use the cluster: give --require-keys and "
            "add a tenant, or set tls_client_ca, or give --allow-no-keys"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_model(settings: Settings) -> None:
    folder = find_model(settings.model, weights=False)

    from volery.workers.engine.startup import check_generates, context_limit
    from volery.workers.models.config import read_config
    from volery.workers.models.shards import check_ranks

    context_limit(config := read_config(folder), settings)
    if not settings.pipelines_only:
        check_generates(config)
    check_ranks(config, settings.tensor_parallel)
