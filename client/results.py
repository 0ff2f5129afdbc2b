"""What the clients return. volery.proto describes each field."""

from dataclasses import dataclass, fields

from volery.protos import volery_pb2 as pb
from volery.protos.convert import FINISH_REASONS, logprobs_from_proto
from volery.protos.outputs import FinishReason, Logprob


@dataclass(frozen=True, kw_only=True)
class Choice:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None  # None on a stream's pieces before the choice's last
    logprobs: list[Logprob]


@dataclass(frozen=True, kw_only=True)
class Completion(Choice):
    """A whole answer, or a stream's piece. Its `text` and the like are those of `choices[0]`.

    A piece has exactly one choice, and `index` says which.
    """

    choices: list[Choice]
    prompt_tokens: int
    cached_tokens: int
    prompt_logprobs: list[Logprob]
    request_id: str
    model: str
    worker: str


@dataclass(frozen=True, kw_only=True)
class WorkerStatus:
    id: str
    pid: int
    running: int
    waiting: int
    kv_blocks_in_use: int
    kv_blocks_cached: int
    kv_blocks_total: int
    block_size: int
    max_context: int
    preemptions: int
    device: str
    kernels: str


@dataclass(frozen=True, kw_only=True)
class Status:
    model: str
    workers: list[WorkerStatus]


def completion(reply: pb.GenerateResponse) -> Completion:
    return _completion(reply, [_choice(choice) for choice in reply.choices])


def pieces(reply: pb.GenerateResponse) -> list[Completion]:
    return [_completion(reply, [_choice(choice)]) for choice in reply.choices]


def status(reply: pb.StatusResponse) -> Status:
    names = [field.name for field in fields(WorkerStatus)]
    workers = [WorkerStatus(**{name: getattr(w, name) for name in names}) for w in reply.workers]
    return Status(model=reply.model, workers=workers)


def _choice(choice: pb.Choice) -> Choice:
    return Choice(
        index=choice.index,
        text=choice.text,
        token_ids=list(choice.token_ids),
        finish_reason=FINISH_REASONS.get(choice.finish_reason),
        logprobs=logprobs_from_proto(choice.logprobs),
    )


def _completion(reply: pb.GenerateResponse, choices: list[Choice]) -> Completion:
    return Completion(
        **vars(choices[0]),
        choices=choices,
        prompt_tokens=reply.prompt_tokens,
        cached_tokens=reply.cached_tokens,
        prompt_logprobs=[] if choices[0].index else logprobs_from_proto(reply.prompt_logprobs),
        request_id=reply.request_id,
        model=reply.model,
        worker=reply.worker,
    )
