"""The signals that stop a command. Use these on the main thread."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RESEND_S = 0.05


def interrupt_on_signals() -> None:
    """The first raises KeyboardInterrupt, with its number. Later ones are ignored, as a second
    Ctrl-C must not cut the clean-up short."""
    numbers = [x for x in _STOP_SIGNALS if x != signal.SIGHUP or not _is_ignored(x)]  # see nohup

    def interrupt(received: int, _: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt(received)

    def listen() -> None:
        for number in numbers:
            signal.signal(number, interrupt)

    def resend(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops what is raised in a finaliser or in a weak reference's callback."""
        if isinstance(dropped.exc_value, KeyboardInterrupt):
            listen()
            threading.Timer(_RESEND_S, os.kill, (os.getpid(), *dropped.exc_value.args)).start()
        else:
            sys.__unraisablehook__(dropped)

    sys.unraisablehook = resend
    listen()


@contextlib.contextmanager
def on_signals(call: Callable[[int], object]) -> Iterator[None]:
    """Within the block, each that is not ignored calls this with its number."""
    with contextlib.ExitStack() as handlers:
        for number in _STOP_SIGNALS:
            if not _is_ignored(number):
                before = signal.signal(number, lambda received, _: call(received))
                handlers.callback(signal.signal, number, before)
        yield


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """For a block that forks: an exception in a fork's hooks would leave logging's lock held."""
    received: list[int] = []
    try:
        with on_signals(received.append):
            yield
    finally:
        if received:
            signal.raise_signal(received[0])


def _is_ignored(number: int) -> bool:
    return signal.getsignal(number) == signal.SIG_IGN
