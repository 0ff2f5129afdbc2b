"""What the router says of itself and its workers."""

from volery.protos import volery_pb2 as pb
from volery.router.core import Router
from volery.router.fleet.link import WorkerLink


def status_of(router: Router) -> pb.StatusResponse:
    model = router.model()
    workers, options = list(map(_worker_status, model.links)), model.options
    pipelines = [
        pb.Pipeline(
            name=name,
            inputs={key: x.type for key, x in spec.inputs.items()},
            outputs=spec.outputs,
        )
        for name, spec in model.pipelines.items()
    ]
    return pb.StatusResponse(
        model=model.name,
        workers=workers,
        pipelines=pipelines,
        placement=options.placement,
        round_size=options.round_size,
        admission=options.admission,
        ledger_away=router.bank.away,
        open_requests=router.open.total,
        moves=model.num_moves,
    )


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
                catalogues=[
                    pb.Catalogue(name=key, version=state.version, items=state.items)
                    for key, state in x.catalogues.items()
                ],
            )
            for name, x in about.pipelines.items()
        ],
        max_step_tokens=about.step_tokens,
        queued=view.num_queued,
        kv_blocks_indexed=len(view.cache.held),
        draining=view.draining,
        **load,
    )
