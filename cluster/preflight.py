"""The faults that can be found in seconds, before anything is deployed."""

import contextlib
import ipaddress
import logging
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from volery.cluster.home import admin_key, ledger_location
from volery.cluster.layout import RayNode, plan_layouts
from volery.cluster.settings import Settings
from volery.common.imports import lasting_imports
from volery.common.userfiles import blaming
from volery.protos.api.errors import SetupError, Unavailable, first_line
from volery.protos.api.request import Adapter
from volery.protos.pipeline.spec import PipelineSpec
from volery.workers.options import USUAL_LORAS

logger = logging.getLogger(__name__)


class Checked(NamedTuple):
    settings: Settings  # with what the served model's task implies
    pipelines: list[PipelineSpec]
    pins: dict[str, str]  # for each model's name, its folder or its hub name with a commit
    chat_template: str | None  # the text of the setting's file
    adapters: dict[str, Adapter]


def preflight(settings: Settings, weights: bool = False) -> list[Checked]:
    """One for each model. Raises SetupError.

    `weights` adds the large files, catalogues among them. They come last, as
    they may need fetching, which is then done once for all the workers on this machine."""
    _check_ledger(settings)
    return _check_models(settings, weights)


@contextlib.contextmanager
def preflight_in_background(settings: Settings) -> Iterator[Callable[[], list[Checked]]]:
    """Gives a function that waits for the result of `preflight`, with the weights.

    Most of the time goes to importing torch and transformers, so a child checks the models while
    this process imports Ray. A fork is safe only on Linux, and before torch has threads.
    """
    if sys.platform != "linux" or "torch" in sys.modules:
        found = preflight(settings, weights=True)
        yield lambda: found
        return

    def check() -> None:
        ours.close()
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        try:
            with lasting_imports():
                import_module("volery.cluster.models")
            try:
                answer: list[Checked] | str = _check_models(settings, weights=True)
            except SetupError as refusal:
                answer = str(refusal)
            sys.stdout.flush()
            theirs.send(answer)
        except (KeyboardInterrupt, BrokenPipeError):
            pass
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # an ordinary exit waits for every thread

    def wait() -> list[Checked]:
        try:
            answer = ours.recv()
        except EOFError:
            child.join()
            raise SetupError(f"the models' checks ended with status {child.exitcode}") from None
        child.kill()  # a Python node's module may have started a thread that never ends
        child.join()
        if isinstance(answer, str):
            raise SetupError(answer)
        return answer

    _check_ledger(settings)
    ours, theirs = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=check)
    with theirs:
        child.start()
    try:
        yield wait
    finally:
        child.kill()
        child.join()
        ours.close()


def _exit_with_parent() -> None:
    """A child whose parent was killed would go on downloading, and hold the parent's files."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


def _check_models(settings: Settings, weights: bool) -> list[Checked]:
    models, found = settings.by_model(), []
    _check_devices(models)
    for own in models:
        with blaming(f"{own.served_name}: " * (len(models) > 1)):
            found.append(_check_model(own, weights))
    _check_names(found)
    return found


def _check_model(settings: Settings, weights: bool) -> Checked:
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
    if settings.lora and settings.max_loras is None:
        settings = replace(settings, max_loras=USUAL_LORAS)
    if drafter := settings.draft_model:
        settings = replace(settings, speculate=models.pins[drafter])
    if settings.disk_kv:
        settings = replace(settings, disk_kv=_checked_folder(settings))
    return Checked(settings, pipelines, models.pins, models.chat_template, models.read_adapters())


def _checked_folder(settings: Settings) -> str:
    """Of the disk tier. In another Ray it is on the workers' nodes, which will check it."""
    assert settings.disk_kv
    folder = Path(os.path.expanduser(settings.disk_kv)).absolute()  # noqa: PTH111
    if not settings.ray_address:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except (OSError, ValueError) as error:
            raise SetupError(f"--disk-kv: cannot write in {folder}: {first_line(error)}") from error
    return str(folder)


def _check_names(models: list[Checked]) -> None:
    """Requests name these without their models. A built-in pipeline is found by its model."""
    served = {name for x in models for name in x.settings.served_names}
    aliases = served - {x.settings.served_name for x in models}
    holders: dict[str, Settings] = {}
    for checked in models:
        settings, pipelines, adapters = checked.settings, checked.pipelines, checked.adapters
        if taken := served & adapters.keys():
            raise SetupError(f"lora: {min(taken)} is the name of a model")
        if taken := aliases & {x.name for x in pipelines}:
            raise SetupError(f"served_model_name: {min(taken)} is the name of a pipeline")
        for name in (*adapters, *(x.name for x in pipelines if x.name not in settings.roles)):
            if (other := holders.setdefault(name, settings)) is not settings:
                both = f"{other.served_name} and {settings.served_name}"
                raise SetupError(f"{both} both have an adapter or a pipeline called {name}")


def _check_devices(models: list[Settings]) -> None:
    """A private Ray has this machine's GPUs. Those of another are known once it is joined."""
    if models[0].ray_address:
        for settings in (x for x in models if x.device != "auto"):
            settings.check_device(on_gpu=settings.device == "cuda")
        return

    import torch

    from volery.workers.models.loader import choose_device

    for settings in models:
        settings.check_device(on_gpu=choose_device(settings).type == "cuda")
    plan_layouts(models, [RayNode(1, torch.cuda.device_count())])


def _check_ledger(settings: Settings) -> None:
    """This also makes the ledger and the admin key, or brings the ledger up to date."""
    if settings.join:
        return

    from volery.router.accounts.database import Database
    from volery.router.accounts.ledger import read_tenants

    admin_key(create=True)
    location = ledger_location(settings.ledger, settings.name)
    if settings.routers > 1 and settings.router_label and not location.startswith("postgres"):
        raise SetupError("routers on several nodes (router_label) need a postgresql:// ledger")
    try:
        with contextlib.closing(Database(location)) as ledger, ledger.transaction() as db:
            guarded = read_tenants(db) or settings.tls_client_ca or settings.allow_no_keys
    except Unavailable as error:
        raise SetupError(f"cannot open {error}") from error
    needs_keys = settings.require_keys or settings.api_key_digests
    if not (guarded or needs_keys or _is_loopback(settings.host)):
        raise SetupError(
            f"anyone who reaches {settings.host} could use the cluster: give --require-keys and "
            "add a tenant, or give --api-key, or set tls_client_ca, or give --allow-no-keys"
        )


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
