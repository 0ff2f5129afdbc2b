"""A stop signal takes effect wherever it lands."""

import pytest

from support.processes import python

PROGRAM = '''
import logging, os, signal, subprocess, threading, time
from volery.cluster.signals import interrupt_on_signals, signals_deferred

def stop():
    signal.raise_signal(signal.SIGTERM)

class Finalised:
    def __del__(self):
        stop()

class InterruptedLock:
    """In place of logging's, which a hook of each fork takes and another releases."""

    lock, forking = logging._lock, True
    acquire = __enter__ = lock.acquire
    _at_fork_reinit = lock._at_fork_reinit

    def release(self, *_):
        if self.forking:
            self.forking = False
            stop()
        self.lock.release()

    __exit__ = release

def fork():
    logging._lock = InterruptedLock()
    with signals_deferred():
        subprocess.run("true", preexec_fn=os.getpid)

interrupt_on_signals()
try:
    {}
    time.sleep(30)
except KeyboardInterrupt as interrupt:
    stop()
    logs = threading.Thread(target=logging.getLogger, args=["another"], daemon=True)
    logs.start()
    logs.join(30)
    print(signal.Signals(*interrupt.args).name, "stuck" if logs.is_alive() else "clean")
'''


@pytest.mark.parametrize(
    "step",
    ["stop()", "Finalised()", "fork()"],
    ids=["plain code", "a finaliser", "a fork's hook"],
)
def test_the_first_interrupts_and_the_second_is_ignored(step):
    result = python(PROGRAM.format(step))
    assert (result.stdout, result.stderr) == ("SIGTERM clean\n", "")
