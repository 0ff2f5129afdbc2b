"""`volery bench batch`: shuffled few-shot rows, sent by `volery batch` and in file order.

The baseline is what a plain client does: as many usual requests in flight, which the router and
Feather reorder as best they can. Both runs use one cluster, and each has a cache salt of its own,
so both start cold.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from rich.table import Table

from volery.bench.harness.child import served
from volery.protos.api.errors import SetupError

Report = dict[str, Any]

_RUNS = {"file order": ["--no-reorder", "--no-yield"], "volery batch": []}
_GOODS = "apples", "books", "coins", "eggs", "lamps", "maps", "nails", "pens", "ropes", "shells"
_NAMES = "Ada", "Ben", "Cleo", "Dan", "Eve", "Finn", "Gus", "Hana", "Ivan", "June"


class Shape(NamedTuple):
    tasks: int = 32
    rows_per_task: int = 12
    shots: int = 8
    output_tokens: int = 4
    concurrency: int = 32
    kv_tokens: int = 2048


def run_benchmark(model: str, shape: Shape) -> Report:
    settings = {"model": model, "workers": 1, "kv_tokens": shape.kv_tokens, "dashboard": False}
    settings["speculate"] = "off"  # or the second run would guess from the first one's answers
    with served(settings) as child:
        runs = compare(f"http://127.0.0.1:{child.http_port}", shape)
    return {"model": model, **shape._asdict(), **runs}


def compare(url: str, shape: Shape) -> Report:
    prompts = _few_shot_prompts(shape)
    _run("warm-up", url, prompts[:4], shape, [])
    (baseline, expected), (ours, answers) = (
        _run(name, url, prompts, shape, flags) for name, flags in _RUNS.items()
    )
    return {
        "runs": [baseline, ours],
        "speedup": baseline["seconds"] / ours["seconds"],
        "same_answers": sum(answers[name] == text for name, text in expected.items()),
    }


def _few_shot_prompts(shape: Shape) -> list[str]:
    draws = random.Random(0)

    def problem() -> tuple[str, int]:
        name, goods = draws.choice(_NAMES), draws.choice(_GOODS)
        had, bought = draws.randrange(10, 100), draws.randrange(10, 100)
        question = f"{name} has {had} {goods} and buys {bought} more. How many has {name} now?"
        return f"Question: {question}\nAnswer:", had + bought

    prompts = []
    for _ in range(shape.tasks):
        examples = "".join("{} {}\n\n".format(*problem()) for _ in range(shape.shots))
        prompts += [examples + problem()[0] for _ in range(shape.rows_per_task)]
    draws.shuffle(prompts)
    return prompts


def _run(
    name: str, url: str, prompts: list[str], shape: Shape, flags: list[str]
) -> tuple[Report, dict[str, str]]:
    """The command's own summary, and each row's answer."""
    body = {"max_tokens": shape.output_tokens, "temperature": 0, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        with source.open("w") as file:
            for number, prompt in enumerate(prompts):
                row = {"custom_id": str(number), "method": "POST", "url": "/v1/completions"}
                own = {"prompt": prompt, "cache_salt": name}
                print(json.dumps(row | {"body": body | own}), file=file)
        command = [sys.executable, "-m", "volery.cluster", "batch", str(source), str(target)]
        command += ["--url", url, "--concurrency", str(shape.concurrency), "--json", *flags]
        print(f"{name}:", file=sys.stderr, flush=True)
        ended = subprocess.run(command, stdout=subprocess.PIPE, check=False)
        results = list(map(json.loads, target.read_bytes().splitlines())) if target.exists() else []
    errors = [x["error"]["message"] for x in results if x["error"]]
    if errors or ended.returncode:
        raise SetupError(f"{name}: {errors[0] if errors else 'the run stopped'}")
    answers = {x["custom_id"]: x["response"]["body"]["choices"][0]["text"] for x in results}
    return {"name": name, **json.loads(ended.stdout)}, answers


def as_table(report: Report) -> Table:
    table = Table("", "rows", "seconds", "rows/s", "hits", box=None, pad_edge=False)
    for run in report["runs"]:
        rows, seconds = run["rows"], run["seconds"]
        hits = run["cached_tokens"] / run["prompt_tokens"]
        table.add_row(
            run["name"], f"{rows:,}", f"{seconds:.1f}", f"{rows / seconds:.1f}", f"{hits:.1%}"
        )
    table.caption = "{speedup:.2f} times as fast; {same_answers:,} equal answers".format(**report)
    return table
