import contextlib

import pytest

from support.servers import ADMIN_KEY, LocalCluster
from support.tenants import Operator


@pytest.fixture(params=["sqlite", "postgresql"])
def location(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "ledger.db")
    return request.getfixturevalue("postgres").emptied_database()


@pytest.fixture
def start(tiny, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("VOLERY_ADMIN_KEY", ADMIN_KEY)
    with contextlib.ExitStack() as stack:

        def start(ledger=tmp_path / "ledger.db", **settings):
            settings["router"] = {"worker_wait_s": 0} | settings.get("router", {})
            cluster = LocalCluster(tiny[1], ledger=str(ledger), **settings)
            return Operator(stack.enter_context(cluster), capsys)

        yield start


@pytest.fixture
def operator(start):
    return start()
