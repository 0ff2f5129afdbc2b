"""What became of a request, for the metrics, the log and the traces."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from volery.protos.api.outputs import FinishReason
from volery.protos.api.sampling import SamplingParams
from volery.router.accounts.billing import RequestBilling
from volery.router.accounts.records import Usage
from volery.router.fleet.attempt import Attempt
from volery.router.scheduling.ticket import Assignment, RoundResult
from volery.router.streams import Stream


class Asked(NamedTuple):
    n: int
    max_tokens: int | None
    temperature: float
    top_p: float


@dataclass(slots=True)
class RequestRecord:
    """Times are on the monotonic clock. It holds figures alone, as it waits to be reported, and
    would keep a whole crowd's prompts and outputs in memory meanwhile."""

    id: str
    label: str  # the client's own id
    model: str
    began: float
    asked_model: str  # an adapter's name, or else the model's
    traceparent: str
    tracestate: str
    background: bool = False
    operation: str = "pipeline"  # or OpenTelemetry's name for a kind of generation
    queued_at: float = 0  # 0 if it was refused before that
    ended: float = 0
    error: type[BaseException] | None = None
    attempts: list[Attempt] = field(default_factory=list)

    tenant: str | None = None  # None if its key was refused
    used: Usage | None = None
    queued_s: float = 0
    prompt_tokens: int = 0
    assignment: Assignment | None = None
    round: RoundResult | None = None  # None if it was never sent

    asked: Asked | None = None
    first_token_at: float = 0
    waited_s: float = 0  # in the worker's queue
    cached_tokens: int = 0
    finish_reasons: tuple[FinishReason, ...] = ()
    lengths: tuple[int, ...] = ()  # of the choices

    pipeline: str = ""
    timings: Mapping[str, float] | None = None

    def until(self, moment: float) -> float:
        """An attempt may learn of its end after the request has, or not at all."""
        return min(moment or self.ended, self.ended)

    def note_billing(self, billing: RequestBilling) -> None:
        self.tenant, self.queued_s = billing.tenant, billing.queued_s
        if (ticket := billing.ticket).round.number:
            self.used, self.prompt_tokens = billing.used, ticket.demand.prompt_tokens
            self.assignment, self.round = ticket.assignment, ticket.round

    def note_generation(self, params: SamplingParams, stream: Stream) -> None:
        self.asked = Asked(params.n, params.max_tokens, params.temperature, params.top_p)
        self.first_token_at, self.waited_s = stream.first_token_at, stream.waited_s
        self.cached_tokens, self.lengths = stream.cached_tokens, stream.lengths
        self.finish_reasons = tuple(stream.finished.values())
