import asyncio
import os
import subprocess
import sys

import pytest

from volery.common.probes import answer_probes, drain_node
from volery.protos.api.errors import SetupError

from support.servers import eventually


def test_a_drain_that_was_killed_does_not_drain_the_next_replica(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLERY_RUN_FOLDER", str(tmp_path))
    (stuck := tmp_path / f"worker-{os.getpid()}").touch()
    code = "from volery.common.probes import drain_node; drain_node()"
    with subprocess.Popen([sys.executable, "-c", code]) as draining:
        eventually(lambda: list(tmp_path.glob("drain-worker*")))
        draining.kill()
    stuck.unlink()

    async def replica():
        drained = asyncio.Event()

        async def drain():
            drained.set()

        present = answer_probes("worker", lambda: True, drain)
        await asyncio.sleep(0)
        assert (stuck.exists(), drained.is_set()) == (True, False)
        await asyncio.gather(present, asyncio.to_thread(drain_node))
        assert drained.is_set()

    asyncio.run(replica())
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_made_fails_the_start(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VOLERY_RUN_FOLDER", str(tmp_path / "file" / "run"))
    with pytest.raises(SetupError, match="cannot make VOLERY_RUN_FOLDER"):
        answer_probes("worker", bool, None)
