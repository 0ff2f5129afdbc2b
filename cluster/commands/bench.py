"""`volery bench`."""

from volery.bench.suites.auction import flags as auction
from volery.bench.suites.chaos import flags as chaos
from volery.bench.suites.compare import flags as compare
from volery.bench.suites.engine import flags as engine
from volery.bench.suites.feather import flags as feather
from volery.bench.suites.gpu import suite as gpu
from volery.bench.suites.overload import flags as overload
from volery.bench.suites.pipelines import flags as pipelines
from volery.bench.suites.placement import flags as placement
from volery.bench.suites.replay import flags as replay
from volery.bench.suites.router import flags as router
from volery.cluster.commands import Commands


def register(commands: Commands) -> None:
    bench = commands.add_parser("bench", help="measure speed and memory")
    kinds = bench.add_subparsers(required=True, metavar="KIND")
    speed = compare, engine, pipelines, feather, replay, placement, auction, router
    for module in (*speed, chaos, overload):
        module.register(kinds)
    on_gpu = kinds.add_parser("gpu", help="check and time every GPU path, in under 8 minutes")
    gpu.add_flags(on_gpu)
    on_gpu.set_defaults(run=gpu.run)
