"""A stop signal takes effect wherever it lands."""

import pytest

from support.processes import python

PROGRAM = """
import logging, os, signal, subprocess, threading, time
from volery.cluster.signals import interrupt_on_signals, signals_deferred

def stop():
    signal.raise_signal(signal.SIGTERM)

class Finalised:
    def __del__(self):
        stop()

def fork():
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
"""


@pytest.mark.parametrize(
    "step",
    ["stop()", "Finalised()", "os.register_at_fork(after_in_parent=stop); fork()"],
    ids=["plain code", "a finaliser", "a fork's hook"],
)
def test_the_first_interrupts_and_the_second_is_ignored(step):
    result = python(PROGRAM.format(step))
    assert (result.stdout, result.stderr) == ("SIGTERM clean\n", "")
