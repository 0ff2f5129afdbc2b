"""The faults that can be found in seconds, before anything is deployed."""

import contextlib
import ipaddress
import logging
from typing import NamedTuple

from volery.cluster.home import admin_key, ledger_location
from volery.cluster.layout import RayNode, plan_layout
from volery.cluster.settings import Settings
from volery.protos.api.errors import SetupError, Unavailable
from volery.protos.pipeline.spec import PipelineSpec

logger = logging.getLogger(__name__)


class Checked(NamedTuple):
    settings: Settings  # with what the served model's task implies
    pipelines: list[PipelineSpec]
    pins: dict[str, str]  # for each model's name, its folder or its hub name with a commit
    chat_template: str | None  # the text of the setting's file


def preflight(settings: Settings, weights: bool = False) -> Checked:
    """Raises SetupError. `weights` adds the large files, catalogues among them. They come last, as
    they may need fetching, which is then done once for all the workers on this machine."""
    _check_ledger(settings)
    _check_device(settings)

    from volery.cluster.models import ClusterModels, check_catalogues
    from volery.cluster.pipelines import with_pipelines

    models = ClusterModels(settings)
    settings, pipelines = with_pipelines(settings, models)
    models.check_uses(settings, pipelines)
    if weights:
        for spec in pipelines:
            check_catalogues(spec)
        models.check_weights()
        models.check_uses(settings, pipelines)  # a head may have turned out to be missing
    for name, pin in models.pins.items():
        if not pin.startswith("/"):
            logger.info("%s is at commit %s", name, pin.partition("@")[2])
    return Checked(settings, pipelines, models.pins, models.chat_template)


def _check_device(settings: Settings) -> None:
    """A private Ray has this machine's GPUs. Those of another are known once it is joined."""
    if settings.ray_address:
        if settings.device != "auto":
            settings.check_device(on_gpu=settings.device == "cuda")
        return

    import torch

    from volery.workers.models.loader import choose_device

    settings.check_device(on_gpu=choose_device(settings).type == "cuda")
    plan_layout(settings, [RayNode(1, torch.cuda.device_count())])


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
