"""What the clients return. volery.proto describes each field."""

from dataclasses import dataclass, field, fields
from typing import Any

from volery.protos import volery_pb2 as pb
from volery.protos.api.convert import FINISH_REASONS, logprobs_from_proto
from volery.protos.api.money import Charge
from volery.protos.api.outputs import FinishReason, Logprob
from volery.protos.pipeline.messages import PipelineResult
from volery.protos.pipeline.values import value_from_proto


@dataclass(frozen=True, kw_only=True)
class Choice:
    index: int
    text: str
    reasoning: str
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
    charge: Charge | None  # None on a stream's pieces before its last


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    name: str
    version: str
    items: int
    source: str = "file"


@dataclass(frozen=True, kw_only=True)
class PipelineInfo:
    name: str
    inputs: dict[str, str]
    outputs: list[str]
    model: str = ""


@dataclass(frozen=True, kw_only=True)
class Build:
    phase: str = "off"
    built: int = 0
    total: int = 0
    problem: str = ""


@dataclass(frozen=True, kw_only=True)
class PipelineReplica:
    name: str
    form: str
    peak_bytes: int
    catalogues: list[Catalogue]
    build: Build = Build()
    problem: str = ""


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
    batching: str
    tip_tokens: int
    stop_share: float
    queued: int
    kv_blocks_indexed: int
    tokens_per_s: float
    max_step_tokens: int
    draining: bool
    pipeline_requests: int
    pipelines: list[PipelineReplica]
    model: str = ""
    host_kv_tokens: int = 0
    disk_kv_tokens: int = 0
    tokens_from_host: int = 0
    tokens_from_disk: int = 0
    tokens_from_peers: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0


@dataclass(frozen=True, kw_only=True)
class ModelStatus:
    name: str
    workers: int
    open_requests: int
    placement: str
    adapters: list[str]
    asleep: bool


@dataclass(frozen=True, kw_only=True)
class RouterStatus:
    id: str
    pid: int
    open_requests: int


@dataclass(frozen=True, kw_only=True)
class Status:
    model: str
    workers: list[WorkerStatus]
    pipelines: list[PipelineInfo]
    placement: str
    round_size: int
    admission: str
    ledger_away: bool
    open_requests: int
    moves: int
    models: list[ModelStatus] = field(default_factory=list)
    routers: list[RouterStatus] = field(default_factory=list)
    router: str = ""


def completion(reply: pb.GenerateResponse) -> Completion:
    return _completion(reply, [_choice(choice) for choice in reply.choices])


def pieces(reply: pb.GenerateResponse) -> list[Completion]:
    return [_completion(reply, [_choice(choice)]) for choice in reply.choices]


def pipeline_result(reply: pb.RunResponse) -> PipelineResult:
    return PipelineResult(
        {output.name: value_from_proto(output.value) for output in reply.outputs},
        timings={timing.node: timing.seconds for timing in reply.timings},
        catalogues=reply.catalogues,
        tokens=reply.tokens,
        charge=_charge(reply),
        worker=reply.worker,
    )


def catalogue(reply: pb.Catalogue) -> Catalogue:
    return Catalogue(**_copied(Catalogue, reply))


def pipeline(reply: pb.Pipeline) -> PipelineInfo:
    return PipelineInfo(
        **_copied(PipelineInfo, reply, inputs=dict(reply.inputs), outputs=list(reply.outputs))
    )


def status(reply: pb.StatusResponse) -> Status:
    lists = {
        "pipelines": list(map(pipeline, reply.pipelines)),
        "workers": list(map(_worker, reply.workers)),
        "models": [
            ModelStatus(**_copied(ModelStatus, x, adapters=[*x.adapters])) for x in reply.models
        ],
        "routers": [RouterStatus(**_copied(RouterStatus, x)) for x in reply.routers],
    }
    return Status(**_copied(Status, reply, **lists))


def _worker(worker: pb.WorkerStatus) -> WorkerStatus:
    replicas = list(map(_replica, worker.pipelines))
    return WorkerStatus(**_copied(WorkerStatus, worker, pipelines=replicas))


def _replica(x: pb.PipelineReplica) -> PipelineReplica:
    catalogues, build = list(map(catalogue, x.catalogues)), Build(**_copied(Build, x.build))
    return PipelineReplica(**_copied(PipelineReplica, x, catalogues=catalogues, build=build))


def _copied(cls: type, message: object, **converted: object) -> dict[str, Any]:
    return {x.name: getattr(message, x.name) for x in fields(cls)} | converted


def _charge(reply: pb.GenerateResponse | pb.RunResponse) -> Charge | None:
    return Charge(**_copied(Charge, reply.charge)) if reply.HasField("charge") else None


def _choice(choice: pb.Choice) -> Choice:
    return Choice(
        index=choice.index,
        text=choice.text,
        reasoning=choice.reasoning,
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
        charge=_charge(reply) if choices[-1].index == reply.choices[-1].index else None,
    )
