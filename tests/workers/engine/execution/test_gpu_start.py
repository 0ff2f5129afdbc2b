"""What a worker decides as it starts on a GPU, tried with none."""

import math
import os
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from volery.bench.workloads.models import TINY, random_model
from volery.kernels.reference import Kernels
from volery.workers import EngineOptions
from volery.workers.devices import relative_error
from volery.workers.distributed.group import share_visible_gpus
from volery.workers.models.config import parse_config
from volery.workers.models.loader import _dtype
from volery.workers.pipelines import plan


@pytest.mark.parametrize(
    ("stored", "setting", "chosen", "told"),
    [
        (torch.float32, "auto", torch.bfloat16, True),
        (torch.bfloat16, "auto", torch.bfloat16, False),
        (torch.float16, "auto", torch.float16, False),
        (torch.float32, "float32", torch.float32, False),
    ],
)
def test_a_gpu_computes_in_16_bits_unless_told(monkeypatch, caplog, stored, setting, chosen, told):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda _: True)
    config = replace(parse_config(dict(TINY)), dtype=stored)
    assert _dtype(config, EngineOptions(dtype=setting), torch.device("cuda")) == chosen
    assert ("computing in torch.bfloat16" in caplog.text) == told


@pytest.mark.parametrize("kernel", ["to_fp8", "rms_norm_fp8", "silu_mul_fp8", "linear_fp8"])
def test_an_fp8_kernel_that_raises_is_found_before_it_is_used(monkeypatch, kernel):
    monkeypatch.setattr(plan, "has_fp8", lambda _: True)
    cpu = torch.device("cpu")
    decoder = replace(random_model(TINY, cpu).decoder, kernels=Kernels(cpu, torch.float32))
    assert plan._lack_of_fp8(decoder) is None
    setattr(decoder.kernels, kernel, None)
    assert f"the {kernel} kernel failed its check" in plan._lack_of_fp8(decoder)


def test_a_rank_sees_its_own_gpu_first_and_then_those_of_its_node(monkeypatch):
    store = dist.HashStore()
    for rank, entry in ((0, '["a", "5"]'), (2, '["b", "1"]'), (3, '["a", "7"]')):
        store.set(f"gpus/{rank}", entry)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6")
    share_visible_gpus(store, 1, 4, "a")
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "6,5,7"


def test_the_replay_check_forgives_rounding_and_nothing_else():
    expected = torch.cat([torch.full((99,), 50.0), torch.tensor([0.01, -math.inf, math.nan])])
    assert relative_error(expected + 0.25, expected) < 0.01  # a step of bfloat16 at 50
    for at, value in ((0, math.nan), (0, math.inf), (100, 0), (101, 0), (slice(9), 0)):
        (actual := expected.clone())[at] = value
        assert relative_error(actual, expected) > 0.05
