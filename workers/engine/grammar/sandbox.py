"""The worker's end of the processes in trial.py."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from multiprocessing.connection import Connection
from typing import Any

from volery.protos.api.errors import GenerationFailed
from volery.workers.engine.grammar import trial
from volery.workers.engine.grammar.lark import Constraints
from volery.workers.engine.grammar.native import Tokens

_SILENCE_S = 120  # it has been stopped or is stuck, since a trial's own limit is on CPU time


class Sandbox:
    """Tries one grammar at a time, for any thread. Its processes start when they are needed."""

    def __init__(self, tokens: Tokens, limit_s: float) -> None:
        self.limit_s = limit_s
        self._tokens = tokens
        self._lock = threading.Lock()
        self._keeper: _Keeper | None = None

    def start(self) -> None:
        with self._lock, contextlib.suppress(EOFError, OSError):  # `judge` will try again
            self._keeper = self._keeper or _Keeper(self._tokens)

    def judge(self, constraints: Constraints) -> trial.Verdict:
        """Raises GenerationFailed if the processes cannot be started, or keep ending."""
        with self._lock:
            for _ in range(2):  # something else may have ended them since the last trial
                keeper, self._keeper = self._keeper, None  # an interrupted one is out of step
                with contextlib.suppress(EOFError, OSError):
                    keeper = keeper or _Keeper(self._tokens)
                    verdict = keeper.ask((constraints, self.limit_s))
                    self._keeper = keeper
                    return verdict
        raise GenerationFailed("the process that tries new grammars ended twice with no verdict")

    def close(self) -> None:
        self._keeper = None


class _Keeper:
    """multiprocessing will not do, as its children import the user's main script again."""

    def __init__(self, tokens: Tokens) -> None:
        ours, theirs = socket.socketpair()
        for end in (ours, theirs):
            end.settimeout(None)  # a program may have set a default
        self._connection = Connection(ours.detach())
        settings = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "MALLOC_ARENA_MAX": "1",  # each further one would count for 64 MiB against the limit
            "RUST_BACKTRACE": "0",
        }
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {trial.__name__} import keep; keep()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | settings,
                process_group=0,
            )
        weakref.finalize(self, _end, process)
        self.ask(tokens)

    def ask(self, message: object) -> Any:
        self._connection.send(message)
        if not self._connection.poll(_SILENCE_S):
            raise TimeoutError
        return self._connection.recv()


def _end(process: subprocess.Popen[bytes]) -> None:
    if process.poll() is None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
