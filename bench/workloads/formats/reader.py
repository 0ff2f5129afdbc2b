"""Reads a trace in whichever format its first object has."""

import itertools
from pathlib import Path

from volery.bench.workloads.formats.mooncake import read_mooncake
from volery.bench.workloads.formats.records import read_records
from volery.bench.workloads.formats.weka import read_weka
from volery.bench.workloads.traces import Trace
from volery.protos.api.errors import SetupError


def read_trace(path: Path) -> Trace:
    """A folder's .json and .jsonl files are one trace, in the order of their names."""
    files = (
        sorted([*path.glob("[!.]*.json"), *path.glob("[!.]*.jsonl")]) if path.is_dir() else [path]
    )
    records = (record for file in files for record in read_records(file))
    if first := next(records, None):
        read = read_weka if first.has("requests") else read_mooncake
        if (trace := read(itertools.chain([first], records))).rows:
            return trace
    raise SetupError(f"{path} has no requests")
