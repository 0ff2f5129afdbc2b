"""The errors that a user can act on. Each message is one line that names the cause."""


class InvalidRequest(ValueError):
    """A request that can never be served as it stands. gRPC reports it as INVALID_ARGUMENT."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class SetupError(RuntimeError):
    """A model, setting or address that Volery cannot start with."""


class Unavailable(RuntimeError):
    """No worker can serve the request now; a retry may work. gRPC reports it as UNAVAILABLE."""


class GenerationFailed(RuntimeError):
    """The model failed on this request alone. gRPC reports it as INTERNAL."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for use inside one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
