"""`volery bench restart`: one cluster computes some prompts, and the next finds them on disk."""

import os
import random
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

from rich.table import Table

from volery.bench.harness.child import served
from volery.client import Client
from volery.protos.api.errors import SetupError

Report = dict[str, Any]


def run_benchmark(model: str, tokens: int, rounds: int, parent: Path | None) -> Report:
    """The second cluster computes other prompts in turn with them, for the cold times."""
    if parent and not parent.is_dir():
        raise SetupError(f"--folder {parent} is not a folder")
    draws = random.Random(0)
    warm_up, *prompts = (draws.choices(range(16, 256), k=tokens) for _ in range(2 * rounds + 1))
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        settings = {"model": model, "workers": 1, "kv_tokens": 2 * tokens + 64, "disk_kv": folder}
        settings["disk_kv_tokens"] = (2 * rounds + 3) * (tokens + 64)
        with served(settings) as child, Client(child.address) as client:
            expected = [_first_token(client, x)[1] for x in (*prompts[:rounds], warm_up)][:-1]
        uncached = _drop_from_page_cache(Path(folder))
        with served(settings) as child, Client(child.address) as client:
            _first_token(client, warm_up[::-1])
            pairs = zip(prompts[:rounds], prompts[rounds:], strict=True)
            runs = [(_first_token(client, a), _first_token(client, b)) for a, b in pairs]
    restored, cold = zip(*runs, strict=True)
    cold_s, restored_s = (median(x[0] for x in own) for own in (cold, restored))
    return {
        "model": model,
        "tokens": tokens,
        "page_cache_dropped": uncached,
        "cold_s": cold_s,
        "restored_s": restored_s,
        "speedup": cold_s / restored_s,
        "cached_tokens": [x[2] for x in restored],
        "same_tokens": [x[1] for x in restored] == expected,
    }


def _first_token(client: Client, prompt: list[int]) -> tuple[float, list[int], int]:
    start = time.perf_counter()
    reply = client.generate(prompt, max_tokens=1, temperature=0)
    return time.perf_counter() - start, reply.token_ids, reply.cached_tokens


def _drop_from_page_cache(folder: Path) -> bool:
    """So that the disk is what is measured."""
    if not hasattr(os, "posix_fadvise"):
        return False
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return True


def as_table(report: Report) -> Table:
    table = Table("prompt", "cold", "from disk", "sooner", "same tokens", box=None, pad_edge=False)
    cells = "{tokens:,}|{cold_s:.3f} s|{restored_s:.3f} s|{speedup:.1f}x|{same_tokens}"
    table.add_row(*cells.format(**report).split("|"))
    return table
