"""`volery simulate`."""

import argparse
from dataclasses import fields

from volery.bench.flags import add_plot_flag, progress, show, within
from volery.bench.simulator.report import as_table, plot, simulate
from volery.bench.simulator.step_costs import CopyCosts, StepCosts
from volery.bench.simulator.worker import Hardware
from volery.bench.trace_flags import WORKLOADS, add_trace_flags, chosen_trace
from volery.cluster.settings import MAX_ROUTERS
from volery.common.options import Commands
from volery.protos.api.errors import SetupError
from volery.router.options import RouterOptions
from volery.router.scheduling.placement import PLACEMENTS
from volery.workers.options import EngineOptions


def register(commands: Commands) -> None:
    parser = commands.add_parser(
        "simulate",
        help="run a trace on a simulated cluster, to size one",
        epilog=WORKLOADS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_trace_flags(parser)
    whole, usual = within(int, 10**9), " (default: %(default)s)"
    add = parser.add_argument
    add("--workers", type=within(int, 4096), default=8, metavar="N", help=usual)
    add("--routers", type=within(int, MAX_ROUTERS), default=1, metavar="N", help=usual)
    text = "how late each of several routers hears of the others' work"
    add("--stale-ms", type=within(float, 1e6), default=100, metavar="X", help=text + usual)
    add("--kv-tokens", type=whole, default=614_400, metavar="N", help="each worker's pool" + usual)
    for name, text in (("host", "in host memory"), ("disk", "on disk")):
        add(
            f"--{name}-kv-tokens",
            type=_size,
            default=0,
            metavar="N",
            help=f"its tier {text}" + usual,
        )
    add("--policy", choices=PLACEMENTS, default="prefix", help="the placement" + usual)
    pace = parser.add_mutually_exclusive_group().add_argument
    pace(
        "--load",
        type=within(float, 1e6),
        default=0.7,
        help="share of the capacity with no cache hits" + usual,
    )
    pace("--rate", type=within(float, 1e9), help="requests/s, in place of --load")
    pace(
        "--concurrency",
        type=whole,
        metavar="N",
        help="keep N requests or conversations open, whatever their times",
    )
    add("--block-size", type=whole, metavar="N", help="of a KV block (default: the trace's)")
    add("--max-running", type=whole, default=EngineOptions().max_running, metavar="N", help=usual)
    add("--max-step-tokens", type=whole, default=Hardware.step_tokens, metavar="N", help=usual)
    add(
        "--speeds",
        type=within(float, 1e3),
        nargs="+",
        default=[1],
        metavar="X",
        help="of the workers, repeated as needed",
    )
    add("--seed", type=int, default=0, help="for the steps' jitter and a --workload" + usual)
    add("--json", action="store_true")
    add_plot_flag(parser, "volery-simulate.png")
    for title, kind in (("step costs", StepCosts), ("copy costs", CopyCosts)):
        costs = parser.add_argument_group(title, kind.__doc__)
        for field in fields(kind):
            flag, text = f"--{field.name.replace('_', '-')}", field.metadata["help"] + usual
            costs.add_argument(flag, type=float, default=field.default, metavar="X", help=text)
    parser.set_defaults(run=_run)


def _size(text: str) -> int:
    return int(text) and int(within(int, 10**9)(text))


def _run(args: argparse.Namespace) -> None:
    copy_costs = CopyCosts(**{field.name: getattr(args, field.name) for field in fields(CopyCosts)})
    costs = StepCosts(**{field.name: getattr(args, field.name) for field in fields(StepCosts)})
    trace = chosen_trace(args, args.seed)
    hardware = Hardware(
        speeds=(args.speeds * args.workers)[: args.workers],
        kv_tokens=args.kv_tokens,
        block_size=args.block_size or trace.block_size,
        step_tokens=args.max_step_tokens,
        options=EngineOptions(max_running=args.max_running),
        costs=costs,
        host_kv_tokens=args.host_kv_tokens,
        disk_kv_tokens=args.disk_kv_tokens,
        copy_costs=copy_costs,
    )
    if not hardware.num_blocks:
        raise SetupError(f"--kv-tokens must be at least one block, of {hardware.block_size} tokens")
    count = len(trace.rows)
    report, outcomes = simulate(
        trace,
        hardware,
        RouterOptions(placement=args.policy),
        load=args.rate * hardware.uncached_seconds(trace) / count if args.rate else args.load,
        concurrency=args.concurrency,
        seed=args.seed,
        routers=args.routers,
        stale_s=args.stale_ms / 1e3,
        progress=progress("simulating", count),
    )
    show(args, report, as_table)
    plot(report, outcomes, args.plot)
