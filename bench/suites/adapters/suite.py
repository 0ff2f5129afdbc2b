"""`volery bench adapters`: `chat` on the base alone, with one adapter, and with a mix of many."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from rich.table import Table
from safetensors.torch import save_file

from volery.bench.harness.machine import describe_machine
from volery.bench.harness.race import Contenders, race
from volery.bench.workloads.synthetic import GREEDY, Draws, chat
from volery.common.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from volery.protos.api.request import Adapter
from volery.workers.engine.engine import Engine
from volery.workers.models.config import ModelConfig
from volery.workers.models.layers import contents
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

Report = dict[str, Any]


def run_benchmark(model: Model, count: int, rank: int, rounds: int, scale: float) -> Report:
    """The adapters are random, in float32, and on every matrix of every layer."""
    options = EngineOptions(kv_tokens=16384, max_loras=count, max_lora_rank=rank, speculate="off")
    engine = Engine(model.decoder, model.vocabulary, options)

    def run(turns: list[Adapter | None], seed: int, scale: float) -> list[list[int]]:
        work = chat(Draws(model.config.vocab_size, seed, scale))
        prompts = [[len(turns) + bool(turns[0]), *x[1:]] for x in work.prompts]  # so none is cached
        params = [replace(GREEDY, max_tokens=length) for length in work.output_lengths]
        adapters = list(islice(cycle(turns), len(prompts)))
        return [x.token_ids for x in engine.generate(prompts, params, adapters)]

    with tempfile.TemporaryDirectory() as folder:
        own = [
            engine.load_adapter(_write_random(Path(folder, str(i)), model.config, rank))
            for i in range(count)
        ]
        ways: dict[str, list[Adapter | None]] = {
            "the base": [None],
            "one adapter": [own[0]],
            f"{count} adapters and the base": [*own, None],
        }

        def entrants(seed: int, scale: float = scale) -> Contenders:
            return {name: partial(run, turns, seed, scale) for name, turns in ways.items()}

        for warm_up in entrants(0, scale / 16).values():
            warm_up()
        rows = race("adapters", entrants, rounds)
    for row in rows:
        row["share_of_base"] = 1 / row.pop("ratio")
        del row["agreement"]
    kernels = model.decoder.kernels
    machine = describe_machine(kernels.device) | {"kernels": kernels.name}
    return {"rank": rank, "scale": scale, "machine": machine, "rows": rows}


def _write_random(folder: Path, config: ModelConfig, rank: int) -> Path:
    tensors = {}
    for number, layer in enumerate(config.layers):
        for linear in contents.linears(layer).values():
            for part in linear.parts:
                name = f"base_model.model.model.layers.{number}.{part.name}.lora_"
                tensors[f"{name}A.weight"] = torch.randn(rank, linear.columns) / linear.columns**0.5
                tensors[f"{name}B.weight"] = torch.randn(part.stored_rows, rank) / 100
    folder.mkdir()
    save_file(tensors, folder / ADAPTER_WEIGHTS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": rank}))
    return folder


def as_table(report: Report) -> Table:
    table = Table("requests of", "seconds", "of the base's throughput", box=None)
    for row in report["rows"]:
        table.add_row(row["contender"], f"{row['seconds']:.2f}", f"{row['share_of_base']:.0%}")
    return table
