"""The errors that a user can act on. Each message is one line that names the cause."""

import difflib
from collections.abc import Iterable

MAX_MESSAGE = 500  # gRPC sends it in a trailer, and a long one loses the status with it
BUSY = "(busy)"  # in place of a field's name: a worker has no room for the request now
UNAVAILABLE = "(unavailable)"  # likewise: it cannot do this now
CONTEXT_OVERFLOW = "This model's maximum context length is"  # OpenAI's words, which clients match


class InvalidRequest(ValueError):
    """A request that can never be served as it stands. gRPC reports it as INVALID_ARGUMENT."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"

    @property
    def is_overflow(self) -> bool:
        """Internal: whether a shorter input, or a model with a longer context, would do."""
        return CONTEXT_OVERFLOW in self.problem


class NotFound(LookupError):
    """The cluster has no model, pipeline or catalogue of that name. gRPC reports NOT_FOUND."""


class AlreadyExists(ValueError):
    """A tenant's name is taken. gRPC reports it as ALREADY_EXISTS."""


class Unauthenticated(RuntimeError):
    """The key is missing, unknown or revoked. gRPC reports it as UNAUTHENTICATED."""


class Exhausted(RuntimeError):
    """A queue or a quota is full; retry later. gRPC reports RESOURCE_EXHAUSTED."""

    def __init__(self, cause: str, retry_after_s: int = 1) -> None:
        """`retry_after_s` is 0 if no wait will help."""
        super().__init__(f"{cause}; retry in {retry_after_s} s" if retry_after_s else cause)
        self.cause, self.retry_after_s = cause, retry_after_s


class TooSlow(RuntimeError):
    """A client took too long to send its request. gRPC reports DEADLINE_EXCEEDED."""


class SetupError(RuntimeError):
    """A model, setting or address that Volery cannot start with."""


class OverCap(Exhausted):
    """It is the tenant's own cap that refuses it, however idle the cluster is."""


class UsedUp(OverCap):
    """The tenant has no credit left, or no quota."""


class Unavailable(RuntimeError):
    """No worker can serve the request now; a retry may work. gRPC reports it as UNAVAILABLE."""


class GenerationFailed(RuntimeError):
    """The model failed on this request alone. gRPC reports it as INTERNAL."""


def failure(problem: str, field: str | None) -> Exception:
    """A worker's error. It names a field if it is the caller's."""
    if field == BUSY:
        return Exhausted(problem)
    if field == UNAVAILABLE:
        return Unavailable(problem)
    return InvalidRequest(field, problem) if field else GenerationFailed(problem)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, if any is close."""
    return "".join(f"; did you mean {x}?" for x in difflib.get_close_matches(name[:100], known, 1))
