"""The flags that choose a trace, for `volery simulate` and `volery bench replay`."""

import argparse
import math
from pathlib import Path

from volery.bench.flags import within
from volery.bench.workloads.built_in import BUILT_IN
from volery.bench.workloads.formats.reader import read_trace
from volery.bench.workloads.traces import Trace

WORKLOADS = "workloads:\n" + "\n".join(f"  {k:12}{v.__doc__}" for k, v in BUILT_IN.items())


def add_trace_flags(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    text = "a file or a folder, in Mooncake's, Qwen-Bailian's or WEKA's format"
    source("--trace", type=Path, metavar="PATH", help=text)
    source("--workload", choices=BUILT_IN)
    add = parser.add_argument
    add("--requests", type=within(int, 10**9), metavar="N", help="only the first N")
    text = "multiplies the pauses between a conversation's turns (default: 1)"
    add("--pause-scale", type=amount, default=1, metavar="X", help=text)
    text = "then cuts longer pauses to so many seconds"
    add("--max-pause", type=amount, default=math.inf, metavar="S", help=text)


def amount(text: str) -> float:
    if not 0 <= (value := float(text)) <= 1e9:
        raise argparse.ArgumentTypeError("must be from 0 to 1e9")
    return value


def chosen_trace(args: argparse.Namespace, seed: int = 0) -> Trace:
    trace = read_trace(args.trace) if args.trace else BUILT_IN[args.workload](seed)
    trace = Trace(trace.rows[: args.requests], trace.block_size)
    return trace.with_pauses(args.pause_scale, args.max_pause)
