"""What the router says of itself and its workers."""

from itertools import starmap

from volery.protos import volery_pb2 as pb
from volery.protos.pipeline.messages import CatalogueState, PipelineState
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.core import Router
from volery.router.fleet.link import WorkerLink
from volery.router.served_model import ServedModel

_NOT_LOADED = PipelineState("", 0, {})
_LOADED = "tokens_from_host", "tokens_from_disk", "tokens_from_peers"


def status_of(router: Router) -> pb.StatusResponse:
    models, routers = router.models, router.peers.everyone
    first, adapters = models.find(), models.adapters()
    return pb.StatusResponse(
        model=first.name,
        workers=[_worker_status(model, link) for model in models for link in model.links],
        pipelines=starmap(pipeline_status, models.pipelines()),
        placement=first.options.placement,
        round_size=first.options.round_size,
        admission=first.options.admission,
        ledger_away=router.bank.away,
        open_requests=sum(sum(x.open_requests.values()) for x in routers),
        moves=sum(x.moves for x in routers),
        models=[
            pb.ModelStatus(
                name=model.name,
                workers=len(model.links),
                open_requests=sum(x.open_requests.get(model.name, 0) for x in routers),
                placement=model.options.placement,
                adapters=sorted(name for name, x in adapters.items() if x.model == model.name),
                asleep=model.fleet.asleep,
            )
            for model in models
        ],
        routers=[
            pb.RouterStatus(
                id=x.endpoint.id, pid=x.pid, open_requests=sum(x.open_requests.values())
            )
            for x in routers
        ],
        router=router.peers.endpoint.id,
    )


def pipeline_status(model: ServedModel, spec: PipelineSpec) -> pb.Pipeline:
    inputs = {name: x.type for name, x in spec.inputs.items()}
    return pb.Pipeline(name=spec.name, inputs=inputs, outputs=spec.outputs, model=model.name)


def catalogue_status(name: str, state: CatalogueState) -> pb.Catalogue:
    return pb.Catalogue(name=name, version=state.version, items=state.items, source=state.source)


def _worker_status(model: ServedModel, link: WorkerLink) -> pb.WorkerStatus:
    about, view = link.about, link.view
    load = view.load._replace(
        waiting=view.load.waiting + view.num_queued_for(view.generation) + view.others.queued,
        pipeline_requests=view.load.pipeline_requests + view.num_queued_for(view.pipelines),
    )._asdict()
    load = {
        name: x for name, x in load.items() if name in pb.WorkerStatus.DESCRIPTOR.fields_by_name
    }
    return pb.WorkerStatus(
        id=link.id,
        model=model.name,
        pid=about.pid,
        device=about.device,
        kernels=about.kernels,
        block_size=about.block_size,
        batching=about.batching,
        max_context=about.limits.max_length,
        kv_blocks_total=about.limits.kv_tokens // about.block_size,
        pipelines=[
            pb.PipelineReplica(
                name=name,
                form=x.form,
                build=pb.Build(**x.build._asdict()),
                peak_bytes=x.peak_bytes,
                catalogues=[catalogue_status(*entry) for entry in x.catalogues.items()],
                problem=view.unfit.get(name, ""),
            )
            for name, x in (dict.fromkeys(view.unfit, _NOT_LOADED) | about.pipelines).items()
        ],
        max_step_tokens=about.step_tokens,
        queued=view.num_queued + view.others.queued,
        kv_blocks_indexed=len(view.cache.held),
        draining=view.draining,
        host_kv_tokens=about.host_kv_tokens,
        disk_kv_tokens=about.disk_kv_tokens,
        **dict(zip(_LOADED, view.load.loaded_tokens, strict=False)),
        **load,
    )
