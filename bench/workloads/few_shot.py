"""A few-shot workload from GSM8K: several applications, each with its own worked examples."""

import json
from pathlib import Path
from typing import Any

from volery.bench.workloads.synthetic import Generation
from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError


def few_shot(
    file: Path, tokenizer: Any, groups: int, members: int, shots: int, out: int
) -> Generation:
    """`file` is JSON Lines of `question` and `answer`. The groups' requests are interleaved."""
    rows = iter(_read(file, groups * (shots + members)))
    prefixes = [
        "".join("Question: {}\nAnswer: {}\n\n".format(*next(rows)) for _ in range(shots))
        for _ in range(groups)
    ]
    texts = [f"{x}Question: {next(rows)[0]}\nAnswer:" for _ in range(members) for x in prefixes]
    return Generation(tokenizer(texts)["input_ids"], [out] * len(texts))


def _read(file: Path, count: int) -> list[tuple[str, str]]:
    rows = []
    for number, line in enumerate(read_text(file).split("\n"), 1):
        try:
            if line.strip():
                row = json.loads(line)
                rows.append((row["question"], row["answer"]))
        except (ValueError, KeyError, TypeError):
            raise SetupError(
                f"{file}, line {number}: not JSON with a question and an answer"
            ) from None
    if len(rows) < count:
        raise SetupError(f"{file} has {len(rows)} rows; the workload needs {count}")
    return rows
