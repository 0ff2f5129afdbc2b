import functools
import os

# Two processes run the tests, and threads that spin while they wait would starve the other one.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
from hypothesis import HealthCheck, settings

from support import models

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _equal_priority():
    """A worker lowers its own priority, and would starve beside the other process's compilers."""
    os.nice(19)


@pytest.fixture(scope="session", autouse=True)
def _own_home(tmp_path_factory):
    """No test may see the user's ledger or keys."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VOLERY_HOME", str(tmp_path_factory.mktemp("home")))
        for name in ("VOLERY_LEDGER", "VOLERY_ADMIN_KEY", "VOLERY_API_KEY"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """A family's name -> (transformers' model, its folder)."""

    @functools.cache
    def make(name):
        model = models.random_model(**models.FAMILIES[name])
        return model, models.save(model, tmp_path_factory.mktemp(name))

    return make


@pytest.fixture(scope="session")
def tiny(family):
    return family("llama3")


@pytest.fixture(scope="session")
def real():
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from volery.common.hub import find_model

    folder = find_model(models.REAL_MODEL)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    """An empty ledger, of each kind."""
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture(scope="module")
def fence(tmp_path_factory):
    from support.processes import Fence

    return Fence(tmp_path_factory.mktemp("fence"))
