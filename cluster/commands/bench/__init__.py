"""`volery bench`."""

from volery.bench import gpu
from volery.cluster.commands import Commands
from volery.cluster.commands.bench import (
    auction,
    chaos,
    compare,
    engine,
    feather,
    overload,
    pipelines,
    placement,
    replay,
    router,
)


def register(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="measure speed and memory")
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    speed = compare, engine, pipelines, feather, replay, placement, auction, router
    for module in (*speed, chaos, overload):
        module.register(kinds)
    on_gpu = kinds.add_parser("gpu", help="check and time every GPU path, in under 8 minutes")
    gpu.add_flags(on_gpu)
    on_gpu.set_defaults(run=gpu.run)
