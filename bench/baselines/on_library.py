"""Runs workloads on OpenVINO GenAI or CTranslate2, whose pins need an environment of their own."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from volery.bench.baselines import library_host
from volery.bench.workloads.synthetic import LABELS, BeamSearch, Generation, Ranking, Workload
from volery.protos.api.errors import SetupError


class Library:
    def __init__(self, name: str, host: "subprocess.Popen[str]") -> None:
        self._name, self._host = name, host
        self._modes: list[str] = self._reply()

    def modes(self, work: Workload) -> dict[str, Callable[[], list[list[int]]]]:
        fields: dict[str, Any]
        match work:
            case Ranking():
                method, fields = "rank", asdict(work) | {"labels": len(LABELS)}
            case BeamSearch():
                method, fields = "search", asdict(work)
            case Generation():
                method, fields = "generate", {"prompts": work.prompts}
                fields |= {"lengths": work.output_lengths, "groups": list(work.groups().items())}
        return {f"{self._name}, {x}": partial(self._call, x, method, fields) for x in self._modes}

    def _call(self, *request: object) -> list[list[int]]:
        print(json.dumps(request), file=self._host.stdin, flush=True)
        return self._reply()

    def _reply(self) -> Any:
        assert self._host.stdout
        if not (line := self._host.stdout.readline()):
            raise SetupError(f"peer {self._name} stopped, with the error above")
        return json.loads(line)


@contextlib.contextmanager
def started(name: str, python: Path, model: Path, int8: bool) -> Iterator[Library]:
    """Converts the model, which takes a minute or so."""
    with tempfile.TemporaryDirectory() as folder:
        weights, threads = "int8" if int8 else "exact", str(torch.get_num_threads())
        command = python, "-I", library_host.__file__, name, model, folder, weights, threads
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as host:
            yield Library(name, host)
