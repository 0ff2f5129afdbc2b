"""`make check-cuda`: all that can be built for a GPU, on a machine that has none.

It shows that the code compiles, and that no kernel spills. It says nothing of results or of speed.
"""

import inspect
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from unittest import mock

import absent_gpu
import torch
from triton.runtime.jit import JITFunction

from volery.bench.workloads.models import (
    GPT_OSS_LAYERS,
    MINI_LM,
    MODERN_BERT,
    QWEN3_0_6B,
    QWEN3_MOE_LAYERS,
    random_weights,
)
from volery.common.pipelines.files import read_pipelines
from volery.common.text.vocabulary import Vocabulary
from volery.kernels.cpu.build import build_library
from volery.kernels.gpu.kernels import TritonKernels
from volery.workers import EngineOptions, Pipeline
from volery.workers.host import usable_cores
from volery.workers.models.cache import ModelCache
from volery.workers.models.config import parse_config
from volery.workers.models.loader import Model, build_decoder, build_encoder
from volery.workers.pipelines.runtime import native
from volery.workers.pipelines.runtime.export import compile_graph

from support import triton_without_gpu

ROOT = Path(__file__).parents[2]
CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


def pipeline_graphs():
    """As an H100 would plan them, at published shapes. Two layers give all kinds of graph."""
    weights, kernels, models = random_weights(CPU), TritonKernels(CPU, torch.bfloat16), {}
    scoring = {"architectures": ["ModernBertForSequenceClassification"], "num_labels": 1}
    shapes = {
        "model": QWEN3_0_6B | {"eos_token_id": 9},
        "experts": GPT_OSS_LAYERS | {"num_local_experts": 4, "vocab_size": 1024},
        "int4": QWEN3_MOE_LAYERS | {"num_experts": 8, "vocab_size": 1024},
        "fp8": MINI_LM,
        "bert": MINI_LM,
        "modern": MODERN_BERT | scoring,
    }
    for name, shape in shapes.items():
        config = parse_config(shape | {"num_hidden_layers": 2})
        build = partial(build_decoder, max_context=64) if config.causal else build_encoder
        network = build(config, weights, kernels, format={"int4": "int4", "fp8": "fp8"}.get(name))
        models[name] = Model(network, weights, Vocabulary.without_text(config.vocab_size))
    model_cache = ModelCache("model", EngineOptions(device="cpu"), models)
    (spec,) = read_pipelines([Path(__file__).with_name("every_graph.yaml")])
    with mock.patch.object(TritonKernels, "launch"):
        stages = Pipeline(spec, model_cache, emulate_fp8=True).plan.stages
    graphs = {name: x for stage in stages for name, x in stage.program.graphs().items()}
    for graph in graphs.values():
        for setting in graph.function.args:
            if isinstance(setting, TritonKernels):
                setting.device, setting.hopper, setting.multiplies_fp8 = CUDA, True, True
    return graphs


def public_names(pattern, is_wanted):
    paths = (x.relative_to(ROOT).with_suffix("") for x in ROOT.glob(pattern))
    modules = [import_module(".".join(("volery", *path.parts))) for path in paths]
    assert modules, pattern
    return {
        name
        for module in modules
        for name, value in vars(module).items()
        if not name.startswith("_") and is_wanted(value) and value.__module__ == module.__name__
    }


def takes_tensors_by_keyword(value):
    return inspect.isfunction(value) and bool(inspect.getfullargspec(value).kwonlyargs)


def check_graph(graph, folder):
    compile_graph(graph, CUDA, folder)
    return {graph.function.func.__name__}


def check_kernels(name, dtype, arch):
    launches = triton_without_gpu.compile(name, dtype, arch)
    assert not [x for x in launches if x["spilled"]], [x for x in launches if x["spilled"]]
    return {launch["kernel"] for launch in launches}


def check_runtime():
    build_library(native.SOURCE)
    return set()


def attempt(check):
    start = time.process_time() + sum(os.times()[2:4])
    try:
        built, problem = check(), None
    except Exception:
        built, problem = set(), traceback.format_exc()
    return built, problem, time.process_time() + sum(os.times()[2:4]) - start


def main(folder):
    absent_gpu.set_up_toolkit(folder)
    os.environ |= dict.fromkeys(("VOLERY_CACHE", "TORCHINDUCTOR_CACHE_DIR"), str(folder))
    os.environ["PYTHONWARNINGS"] = "ignore"  # torch's own, in the pool's processes
    checks = {f"{n}, sm_90": partial(check_graph, x, folder) for n, x in pipeline_graphs().items()}
    checks["runtime.cpp"] = check_runtime
    for arch in (80, 90):
        for name, dtype in triton_without_gpu.COMPILED:
            checks[f"kernels of {name}, {dtype}, sm_{arch}"] = partial(
                check_kernels, name, dtype, arch
            )

    unbuilt = public_names("kernels/gpu/triton_*.py", lambda x: isinstance(x, JITFunction))
    unbuilt -= {"find_run", "gelu_of", "weight_tile"}  # parts of others
    unbuilt |= public_names("workers/pipelines/graphs/[!_]*.py", takes_tensors_by_keyword)
    failures, context = 0, multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(usable_cores(), 8), context, absent_gpu.pretend) as pool:
        for name, (built, problem, seconds) in zip(
            checks, pool.map(attempt, checks.values()), strict=True
        ):
            print(
                f"FAILED {name}\n{problem}" if problem else f"ok {seconds:3.0f} s  {name}",
                flush=True,
            )
            failures += bool(problem)
            unbuilt -= built
    if unbuilt:
        print(f"FAILED: nothing built {', '.join(sorted(unbuilt))}")
    print(f"{len(checks) - failures} of {len(checks)} passed, with torch {torch.__version__}")
    return bool(failures or unbuilt)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
