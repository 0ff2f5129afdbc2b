"""The parts of `volery bench gpu` that check the kernels and generate.

Each takes `tiny` and returns its share of the report. A part that reports "ok": False has run,
and has found a wrong result.
"""

import time
from collections import Counter
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from volery.bench.baselines.floors import floor_seconds
from volery.bench.harness import on_engine
from volery.bench.harness.machine import best_seconds, describe_machine, measure_ceilings
from volery.bench.harness.race import Contenders, race
from volery.bench.suites.engine.sampling import host_cost
from volery.bench.suites.engine.suite import beside_transformers
from volery.bench.suites.feather.stepping import Way
from volery.bench.suites.feather.suite import DEFAULT, race_on
from volery.bench.workloads import synthetic
from volery.bench.workloads.models import (
    QWEN3_0_6B,
    QWEN3_8B,
    TINY,
    model_of,
    random_model,
    random_peer,
)
from volery.bench.workloads.synthetic import GREEDY, SAMPLED, Draws, Groups
from volery.kernels.checks import check_fp8_kernels, check_kernels
from volery.kernels.interface import PagedBatch
from volery.kernels.reference import Kernels, has_fp8
from volery.kernels.select import gated_linear_seconds
from volery.protos.api.sampling import SamplingParams
from volery.workers.engine.engine import Engine
from volery.workers.kv.layout import KVLayout
from volery.workers.models.config import parse_config
from volery.workers.models.loader import Model
from volery.workers.options import EngineOptions

Report = dict[str, Any]


def scale_of(tiny: bool) -> float:
    return 1 / 32 if tiny else 1


def shape(tiny: bool, full: dict[str, Any] = QWEN3_0_6B) -> dict[str, Any]:
    """A config.json's values."""
    return dict(TINY if tiny else full)


def device_of(tiny: bool) -> torch.device:
    return torch.device("cpu" if tiny else "cuda")


def peer_of(tiny: bool) -> Any:
    return random_peer(shape(tiny), device_of(tiny))


def machine(tiny: bool) -> Report:
    kernels = Kernels(device_of(tiny), torch.float32 if tiny else torch.bfloat16)
    return describe_machine(kernels.device) | measure_ceilings(kernels, scale_of(tiny))


def kernels(tiny: bool) -> Report:
    """Every Triton kernel against the reference. The interpreter's bfloat16 is not faithful."""
    from volery.kernels.gpu.kernels import TritonKernels

    sizes = parse_config(shape(tiny)).kernel_shapes(EngineOptions().block_size)[0]
    rows = [
        {"dtype": str(dtype), **asdict(result)}
        for dtype in ([] if tiny else [torch.bfloat16]) + [torch.float16, torch.float32]
        for result in check_kernels(TritonKernels(device_of(tiny), dtype), sizes)
    ]
    if has_fp8(device_of(tiny)):
        results = check_fp8_kernels(TritonKernels(device_of(tiny), torch.bfloat16), sizes)
        rows += [{"dtype": str(torch.float8_e4m3fn), **asdict(result)} for result in results]
    return {"ok": not any(row["problem"] for row in rows), "checks": rows}


def accuracy(tiny: bool) -> Report:
    """Logprobs through chunked prefill and then decode, against transformers in float32.

    On a GPU those steps are padded, replayed from CUDA graphs and overlapped.
    Volery may be off by at most twice as much as transformers is in Volery's own type.
    """
    model = peer_of(tiny)
    engine = _engine(model_of(model, shape(tiny)), max_step_tokens=128, kv_tokens=1024)
    prompt = Draws(engine.limits.vocab_size, seed=0).ids(300)
    params = SamplingParams(max_tokens=32, seed=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
    (output,) = engine.generate([prompt], params)
    ours = torch.tensor([x.logprob for x in output.prompt_logprobs[1:] + output.logprobs])
    ids = torch.tensor(prompt + output.token_ids, device=model.device)

    @torch.no_grad()
    def theirs() -> torch.Tensor:
        table = model(ids[None]).logits[0, :-1].float().log_softmax(-1)
        return table.gather(1, ids[1:, None])[:, 0].cpu()

    rounded = theirs()
    model.float()
    exact = theirs()
    error, peer_error = ((x - exact).abs().mean().item() for x in (ours, rounded))
    return {
        "ok": error <= 2 * peer_error + 1e-4,
        "kernels": engine.runner.decoder.kernels.name,
        "mean_logprob_error": error,
        "transformers_mean_logprob_error": peer_error,
    }


def attention(tiny: bool) -> Report:
    """One layer's attention alone: decode is bound by memory, and prefill by arithmetic."""
    decoder = random_model(shape(tiny), device_of(tiny)).decoder
    k, c = decoder.kernels, decoder.config
    length, block = 32 if tiny else 1024, EngineOptions().block_size

    def seconds(sequences: int, queries: int) -> float:
        def steps(count: int, step: int = 1) -> torch.Tensor:
            return torch.arange(count, device=k.device, dtype=torch.int32) * step

        blocks = sequences * length // block
        random = partial(torch.randn, device=k.device, dtype=k.dtype)
        q = random(sequences * queries, c.layer.heads, c.layer.head_dim)
        cache = random(2, blocks, c.layer.kv_heads, block, c.layer.head_dim)
        batch = PagedBatch(
            positions=steps(0),
            slots=steps(0),
            query_starts=steps(sequences + 1, queries),
            kv_lens=steps(sequences, 0) + length,
            table_starts=steps(sequences, length // block),
            block_table=torch.randperm(blocks, device=k.device, dtype=torch.int32),
        )
        return best_seconds(lambda: k.attention(q, cache, batch), k.device)

    return {
        "decode_bytes_per_s": 256
        * length
        * KVLayout.of(decoder, 1).bytes_per_token
        / c.num_layers
        / seconds(256, 1),
        "prefill_flops": 8 * 2 * length**2 * c.layer.heads * c.layer.head_dim / seconds(8, length),
    }


def gated_product(tiny: bool) -> Report:
    """The MLP's first half on a full step, fused and with cuBLAS. A worker takes the faster."""
    if tiny:
        return {}
    from volery.kernels.gpu.kernels import TritonKernels

    k, block = TritonKernels(device_of(tiny), torch.bfloat16), EngineOptions().block_size
    return {
        name: gated_linear_seconds(k, parse_config(dict(full)).kernel_shapes(block)[0])
        for name, full in (("0.6B", QWEN3_0_6B), ("8B", QWEN3_8B))
    }


def throughput_of(
    full: dict[str, Any], sampling: SamplingParams, tiny: bool, small: dict[str, Any] = TINY
) -> Report:
    """Volery alone on a full card, against the least time that the card's ceilings allow."""
    engine = _engine(random_model(small if tiny else full, device_of(tiny)))
    decoder, scale = engine.runner.decoder, scale_of(tiny)
    ceilings = measure_ceilings(decoder.kernels, scale / 2)
    vocab = engine.limits.vocab_size
    warm_up = synthetic.chat(Draws(vocab, 0, scale))
    on_engine.generate(engine, warm_up.prompts, warm_up.output_lengths, sampling)
    work = synthetic.throughput(Draws(vocab, 1, scale))
    start = time.perf_counter()
    tokens = sum(map(len, on_engine.generate(engine, work.prompts, work.output_lengths, sampling)))
    seconds = time.perf_counter() - start
    floor = floor_seconds(decoder, work, ceilings)
    return {
        "kernels": decoder.kernels.name,
        "seconds": seconds,
        "output_tokens_per_s": tokens / seconds,
        "floor_seconds": floor,
        "share_of_ceiling": floor / seconds,
    } | ({"sampler": host_cost(decoder.kernels)} if sampling.temperature else {})


throughput = partial(throughput_of, QWEN3_0_6B, GREEDY)
sampled = partial(throughput_of, QWEN3_0_6B, SAMPLED)
throughput_8b = partial(throughput_of, QWEN3_8B, GREEDY)


def bans(tiny: bool) -> Report:
    """`min_tokens` bans the tokens that a plain run drew most, as `bad_words` would ban its own."""
    engine = _engine(random_model(shape(tiny), device_of(tiny)), kv_tokens=16384, speculate="off")
    prompts = synthetic.chat(Draws(engine.limits.vocab_size, 0, scale_of(tiny))).prompts

    def drawn(params: SamplingParams) -> list[int]:
        return [x for output in engine.generate(prompts, params) for x in output.token_ids]

    plain = replace(GREEDY, max_tokens=64)
    banned = tuple(token for token, _ in Counter(drawn(plain)).most_common(16))
    banning = replace(plain, min_tokens=64, stop_token_ids=banned)
    ways = {"plain": lambda: [drawn(plain)], "bans": lambda: [drawn(banning)]}
    results = race("bans", lambda _: ways, 3)
    for row in results:
        del row["agreement"]  # they differ by design
    return {"ok": not {*banned} & {*drawn(banning)}, "results": results}


def graphs(tiny: bool) -> Report:
    """What the engine's CUDA graphs and its overlap are worth."""
    model, scale = random_model(shape(tiny), device_of(tiny)), scale_of(tiny)
    ways = {
        "graphs and overlap": EngineOptions(kv_tokens=65536, overlap=True),
        "graphs": EngineOptions(kv_tokens=65536, overlap=False),
        "neither": EngineOptions(kv_tokens=65536, overlap=False, cuda_graphs=False),
    }
    engines = {name: Engine(model.decoder, model.vocabulary, x) for name, x in ways.items()}

    def entrants(name: str, seed: int) -> Contenders:
        draws = Draws(model.decoder.config.vocab_size, f"{name} {seed}", scale)
        work = synthetic.WORKLOADS[name](draws)
        return {way: partial(on_engine.run, engine, work) for way, engine in engines.items()}

    names = "single", "chat", "shared"
    return {name: race(name, partial(entrants, name), rounds=3) for name in names}


def _beside_transformers(name: str, tiny: bool) -> Report:
    model, scale = peer_of(tiny), scale_of(tiny)
    engine = _engine(model_of(model, shape(tiny)), kv_tokens=16384)

    def entrants(seed: int, scale: float = scale) -> Contenders:
        work = synthetic.WORKLOADS[name](Draws(engine.limits.vocab_size, seed, scale))
        return beside_transformers(engine, model, work)

    for warm_up in entrants(0, scale / 8).values():
        warm_up()
    return {"results": race(name, entrants, rounds=1)}


chat = partial(_beside_transformers, "chat")
single = partial(_beside_transformers, "single")


def feather(tiny: bool) -> Report:
    """200 requests with the paper's prefixes of 5,000 tokens, in a pool that holds 19 of those."""
    model, scale = random_model(shape(tiny), device_of(tiny)), 1 / 256 if tiny else 1
    ways = [DEFAULT, Way("fcfs"), Way("rule", False), Way("fcfs", False)]
    race_on(model, "warming up", Groups(2, 4, 5000, 20, 4, 20_000), ways[:1], scale)
    sweep = [Groups(groups, 200 // groups, 5000, 20, 100, 100_000) for groups in (5, 25, 100)]
    return {str(x): race_on(model, str(x), x, ways, scale) for x in sweep}


def _engine(model: Model, **settings: Any) -> Engine:
    return Engine(model.decoder, model.vocabulary, EngineOptions(memory_fraction=0.8, **settings))
