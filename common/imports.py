"""Quicker imports of large libraries."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """For the start of a process. Modules are never garbage, yet the collector would walk them
    again and again as they load, for a fifth of the time. Nothing that exists by the end of the
    block is ever collected."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
