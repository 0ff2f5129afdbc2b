"""What became of a request, for the metrics and the log."""

from collections.abc import Mapping
from dataclasses import dataclass

from volery.protos.api.outputs import FinishReason
from volery.router.accounts.billing import RequestBilling
from volery.router.accounts.records import Usage
from volery.router.scheduling.ticket import Assignment, RoundResult
from volery.router.streams import Stream


@dataclass(slots=True)
class RequestRecord:
    """Times are on the monotonic clock. It holds figures alone, as it waits to be reported, and
    would keep a whole crowd's prompts and outputs in memory meanwhile."""

    id: str
    label: str  # the client's own id
    model: str
    began: float
    ended: float = 0
    error: type[BaseException] | None = None
    worker: str = ""

    tenant: str | None = None  # None if its key was refused
    used: Usage | None = None
    queued_s: float = 0
    prompt_tokens: int = 0
    assignment: Assignment | None = None
    round: RoundResult | None = None  # None if it was never sent

    first_token_at: float = 0
    waited_s: float = 0  # in the worker's queue
    cached_tokens: int = 0
    finish_reasons: tuple[FinishReason, ...] = ()

    pipeline: str = ""
    timings: Mapping[str, float] | None = None

    def note_billing(self, billing: RequestBilling) -> None:
        self.tenant, self.queued_s = billing.tenant, billing.queued_s
        if (ticket := billing.ticket).round.number:
            self.used, self.prompt_tokens = billing.used, ticket.demand.prompt_tokens
            self.assignment, self.round = ticket.assignment, ticket.round

    def note_outputs(self, stream: Stream) -> None:
        self.first_token_at, self.waited_s = stream.first_token_at, stream.waited_s
        self.cached_tokens = stream.cached_tokens
        self.finish_reasons = tuple(stream.finished.values())
