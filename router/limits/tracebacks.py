"""Lets a failed request's memory go at once.

An error that is kept, in a stream, a queue or a future, and then raised, makes a cycle: its
traceback has the frames that hold it. They also hold the request's body and prompts, which would
stay until a full collection, and stall every stream as they go.
"""

from volery.protos.api import errors

_EXPECTED = errors.InvalidRequest, errors.Exhausted, errors.Unavailable, errors.GenerationFailed


def drop_tracebacks(error: BaseException | None) -> None:
    """Of an error that has been dealt with, and of those that led to it."""
    while error:
        error.__traceback__, error = None, error.__context__


def to_keep(error: Exception) -> Exception:
    """For a reader that may never come. A bug keeps its traceback, which the log needs."""
    if isinstance(error, _EXPECTED):
        drop_tracebacks(error)
    return error
