"""A process that compiles for a worker, and keeps the compiler's memory and its GIL out of it.

multiprocessing will not do, as its children import the user's main script again. The child leads a
process group, so that its C++ compilers end with it, and it ends when its parent does.
"""

import contextlib
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

import psutil

_POLLS = 200  # within a job's limit; each reads the whole table of processes


class JobFailed(Exception):
    """Its text says how, and follows the job's name."""


class Child:
    def __init__(self, idle: bool) -> None:
        """An `idle` child has only the time that nothing else wants."""
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            process_group=0,
        )
        if idle:
            with contextlib.suppress(OSError):  # some sandboxes allow neither
                os.setpriority(os.PRIO_PROCESS, process.pid, 19)
                if sys.platform == "linux":
                    os.sched_setscheduler(process.pid, os.SCHED_IDLE, os.sched_param(0))

    def run(self, job: Callable[[], object], limit_s: float, log: Path) -> None:
        """Raises JobFailed, after which the child is of no more use.

        The limit counts the time that the job computes or sleeps, and not its waits for a core.
        """
        jobs, answers = self._process.stdin, self._process.stdout
        assert jobs and answers
        with contextlib.suppress(BrokenPipeError):  # there will be no answer either
            pickle.dump(pickle.dumps(job), jobs)
            jobs.flush()
        (before, _), asleep_s, problem = self._activity(), 0.0, ""
        answered, period_s = select.poll(), max(limit_s / _POLLS, 0.1)
        answered.register(answers, select.POLLIN)
        while not (problem or answered.poll(1000 * period_s)):
            cpu_s, runnable = self._activity()
            asleep_s += 0 if runnable else period_s
            if cpu_s - before + asleep_s > limit_s:
                problem = f"took over {limit_s:g} s"
        if problem or not answers.readline():
            self.stop()
            self._log.seek(0)
            log.write_bytes(self._log.read())
            raise JobFailed(f"{problem or 'did not compile'}; its output is in {log}")

    def stop(self) -> None:
        """May be called from any thread. A compiler that is asked to end deletes its output."""
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGTERM)
                os.killpg(self._process.pid, signal.SIGCONT)

    def close(self) -> None:
        self.stop()
        with self._log, contextlib.suppress(BrokenPipeError), self._process:
            pass

    def _activity(self) -> tuple[float, bool]:
        """The CPU time of the child and its compilers, and whether any of them wants a core."""
        cpu_s, runnable = 0.0, False
        with contextlib.suppress(psutil.Error):
            child = psutil.Process(self._process.pid)
            for process in (child, *child.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    cpu_s += sum(process.cpu_times()[:4])
                    runnable |= process.status() == psutil.STATUS_RUNNING
        return cpu_s, runnable


def _serve() -> None:
    """Run each job on standard input, and answer with a line. A failure ends the process."""
    jobs: SimpleQueue[bytes] = SimpleQueue()

    def listen(stream: int) -> None:
        with contextlib.suppress(EOFError, pickle.UnpicklingError), open(stream, "rb") as source:
            while True:
                jobs.put(pickle.load(source))
        os.killpg(0, signal.SIGTERM)

    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a parent that is stopping ignores it
    threading.Thread(target=listen, args=(os.dup(0),), daemon=True).start()
    answers = os.dup(1)
    os.dup2(2, 1)  # whatever the compiler prints
    while True:
        pickle.loads(jobs.get())()
        os.write(answers, b"\n")


if __name__ == "__main__":
    _serve()
