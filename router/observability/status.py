"""What the router says of itself and its workers."""

from volery.protos import volery_pb2 as pb
from volery.protos.pipeline.messages import CatalogueState, PipelineState
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.core import Router
from volery.router.fleet.link import WorkerLink

_NOT_LOADED = PipelineState("", 0, {})


def status_of(router: Router) -> pb.StatusResponse:
    model = router.model()
    workers, options = list(map(_worker_status, model.links)), model.options
    return pb.StatusResponse(
        model=model.name,
        workers=workers,
        pipelines=map(pipeline_status, model.pipelines.values()),
        placement=options.placement,
        round_size=options.round_size,
        admission=options.admission,
        ledger_away=router.bank.away,
        open_requests=router.open.total,
        moves=model.num_moves,
    )


def pipeline_status(spec: PipelineSpec) -> pb.Pipeline:
    inputs = {name: x.type for name, x in spec.inputs.items()}
    return pb.Pipeline(name=spec.name, inputs=inputs, outputs=spec.outputs)


def catalogue_status(name: str, state: CatalogueState) -> pb.Catalogue:
    return pb.Catalogue(name=name, version=state.version, items=state.items, source=state.source)


def _worker_status(link: WorkerLink) -> pb.WorkerStatus:
    about, view = link.about, link.view
    load = view.load._replace(
        waiting=view.load.waiting + len(view.generation),
        pipeline_requests=view.load.pipeline_requests + len(view.pipelines),
    )._asdict()
    load = {
        name: x for name, x in load.items() if name in pb.WorkerStatus.DESCRIPTOR.fields_by_name
    }
    return pb.WorkerStatus(
        id=link.id,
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
        queued=view.num_queued,
        kv_blocks_indexed=len(view.cache.held),
        draining=view.draining,
        **load,
    )
