import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from volery.kernels.checks import check_kernels

from support.paths import TESTS
from support.shapes import AWKWARD, PUBLISHED

pytest.importorskip("triton", reason="Triton exists on Linux only")


def without_gpu(action, jobs):
    env = {
        "PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path]),
        "TRITON_INTERPRET": str(int(action == "interpret")),
    }
    command = [sys.executable, "-m", "support.triton_without_gpu", action, json.dumps(jobs)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    assert result.returncode == 0, result.stderr
    return zip(jobs, json.loads(result.stdout), strict=True)


@pytest.mark.parametrize("third", range(3))  # together they come near a test's time limit
@pytest.mark.parametrize(
    "jobs",
    [
        [*product(AWKWARD, ["float16"]), ("two-way, nothing aligned", "float32")],
        pytest.param(list(product(AWKWARD, ["float32"])), marks=pytest.mark.slow),
    ],
    ids=["float16", "float32, whose small tiles take minutes"],
)
def test_the_interpreter_agrees_with_the_reference(jobs, third):
    """Not in bfloat16, which the interpreter does not compute faithfully."""
    for job, problems in without_gpu("interpret", jobs[third::3]):
        main = {"two_way_attention", "attention", "delta_net", "quantised_linear", "lora"}
        assert problems.keys() & main
        assert {name: problem for name, problem in problems.items() if problem} == {}, job


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.slow), 90])
def test_every_launch_compiles_with_no_spills(arch):
    from support.triton_without_gpu import COMPILED

    most_shared = {80: 99 << 10, 90: 227 << 10}[arch]  # the least that a card of the family has
    for job, launches in without_gpu("compile", [(*job, arch) for job in COMPILED]):
        shape, expected = PUBLISHED[job[0]], {"prefill", "decode", "merge"}
        if shape.two_way or shape.delta:
            expected = {"delta_chunks", "expert_product"} if shape.delta else {"two_way", "gelu"}
        if shape.lora_rank:
            expected = {"lora_shrink", "lora_expand"}
        assert shape.weights or expected <= {x["kernel"] for x in launches}
        for launch in launches:
            assert launch["spilled"] == 0, (job, launch)
            assert launch["shared"] <= most_shared, (job, launch)
            if launch["prefill"] and arch == 90 and job[1] != "float32" and shape.head_dim <= 256:
                assert launch["wgmma"], (job, launch)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("name", PUBLISHED | AWKWARD)
def test_a_gpu_agrees_with_the_reference(name, dtype):
    from volery.kernels.gpu.kernels import TritonKernels

    results = check_kernels(TritonKernels(torch.device("cuda"), dtype), (PUBLISHED | AWKWARD)[name])
    assert [result for result in results if result.problem] == []
