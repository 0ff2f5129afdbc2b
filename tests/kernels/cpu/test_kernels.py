from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from volery.kernels import checks
from volery.kernels.checks import check_kernels
from volery.kernels.cpu.build import BuildError, build_library
from volery.kernels.cpu.kernels import CpuKernels

from support.models import REAL_MODEL
from support.processes import python
from support.shapes import AWKWARD, PUBLISHED


@pytest.mark.parametrize("name", PUBLISHED | AWKWARD)
def test_every_kernel_agrees_with_the_reference(name):
    results = check_kernels(CpuKernels(), (PUBLISHED | AWKWARD)[name])
    assert [result for result in results if result.problem] == []


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [0, 1, 7, 13, 97, 400])
def test_the_product_loses_nothing_of_the_stored_weights(dtype, rows):
    torch.manual_seed(rows)
    k, x, weight = CpuKernels(), torch.randn(rows, 67), torch.randn(45, 67).to(dtype)
    packed = k.pack(weight)
    assert packed.dtype == dtype
    assert torch.equal(k.embed(torch.arange(45), packed), weight.float())
    assert torch.equal(k.linear(torch.eye(67), packed, 45), weight.float().T)
    torch.testing.assert_close(k.linear(x, packed, 45), (x.double() @ weight.double().T).float())


@pytest.mark.parametrize("width", [160, 4200])  # the second is taken two panels at a time
def test_a_row_of_the_product_does_not_depend_on_its_batch(width):
    k, x, residual = CpuKernels(), torch.randn(101, 576), torch.randn(101, width)
    packed = k.pack(torch.randn(width, 576).bfloat16())
    together = k.linear(x, packed, width, residual)
    for count in (1, 2):
        parts = zip(x.split(count), residual.split(count), strict=True)
        assert torch.equal(torch.cat([k.linear(a, packed, width, b) for a, b in parts]), together)


@pytest.mark.parametrize("rows", [1, 100])  # small and large results have their own buffers
def test_a_result_is_not_overwritten_while_a_view_of_it_is_held(rows):
    k = CpuKernels()
    packed = k.pack(torch.eye(64))
    held = [
        k.linear(torch.full((rows * (20 - i), 64), float(i)), packed, 64)[5:] for i in range(12)
    ]
    assert [x.unique().tolist() for x in held] == [[i] for i in range(12)]


def test_misfitting_tensors_raise_instead_of_reading_out_of_bounds():
    k = CpuKernels()
    packed = k.pack(torch.randn(16, 8))
    for x, width in ((torch.randn(2, 9), 16), (torch.randn(2, 8), 99), (torch.randn(8, 2).T, 16)):
        with pytest.raises(RuntimeError, match="volery"):
            k.linear(x, packed, width)


def test_the_vector_widths_of_arm_and_avx512_give_the_same_results():
    code = """
import torch
from support.shapes import AWKWARD, PUBLISHED
from volery.kernels.checks import check_kernels
from volery.kernels.cpu.kernels import CpuKernels
k = CpuKernels()
for shape in [PUBLISHED["SmolLM2-135M"], *AWKWARD.values()]:
    assert not [result for result in check_kernels(k, shape) if result.problem]
from support.products import CPU_KINDS, assert_exact
for kind in CPU_KINDS.values():
    assert_exact(k, kind)
halves = torch.arange(-2**15, 2**15).short().view(torch.float16).nan_to_num(0, 0, 0)[:, None]
assert torch.equal(k.linear(torch.ones(1, 1), k.pack(halves), 2**16), halves.float().T)
print(k.pack(halves).shape[2])
"""

    def panel_width(lanes):
        return int(python(code, VOLERY_CXXFLAGS=f"-DVOLERY_LANES={lanes}").stdout)

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(panel_width, (4, 16))) == [8, 32]


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_working_compiler_the_torch_form_runs_and_says_so(tmp_path, compiler):
    code = f"""
from volery.workers import Engine, EngineOptions, SamplingParams
engine = Engine.load({REAL_MODEL!r}, EngineOptions(device="cpu", kv_tokens=64))
france = [504, 3575, 282, 4649, 314]  # The capital of France is
(output,) = engine.generate([france], SamplingParams(temperature=0, max_tokens=2))
print(engine.runner.decoder.kernels.name, output.text)
"""
    result = python(code, CXX=compiler, VOLERY_CACHE=str(tmp_path))
    assert result.stdout == "torch  Paris.\n"
    assert "FALLING BACK" in result.stderr
    assert compiler in result.stderr


def test_a_library_is_built_once_and_again_when_a_header_changes(tmp_path, monkeypatch):
    calls, compiler = tmp_path / "calls", tmp_path / "counting-c++"
    compiler.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec c++ "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("VOLERY_CACHE", str(tmp_path / "cache"))
    source, header = tmp_path / "answer.cpp", tmp_path / "answer.h"
    source.write_text('#include "answer.h"\n')
    header.write_text("int answer() { return 1; }\n")

    with ThreadPoolExecutor(4) as threads:
        (first,) = set(threads.map(build_library, [source] * 4))
    assert calls.read_text() == "\n"

    header.write_text("int answer() { return 2; }\n")
    assert build_library(source) != first
    header.write_text("not C++\n")
    with pytest.raises(BuildError, match=r"its output is in .*\.log"):
        build_library(source)


@pytest.mark.parametrize(
    "name",
    [
        "SmolLM2-135M",
        *(k for k, x in AWKWARD.items() if "rope_store" in checks.cases_of(x) and not x.int8_kv),
    ],
)
def test_a_float16_cache_changes_nothing_but_what_it_rounds(name):
    shape = (PUBLISHED | AWKWARD)[name]

    def results(store):
        class Rounded(CpuKernels):
            def rope_store(self, qkv, cache, *rest):
                q = super().rope_store(qkv, stored := store(cache), *rest)
                cache.copy_(stored.half())
                return q

            def attention(self, q, cache, *rest):
                return super().attention(q, store(cache), *rest)

        return [
            checks.cases_of(shape)[case](Rounded(), shape) for case in ("rope_store", "attention")
        ]

    narrow, wide = results(torch.Tensor.half), results(lambda cache: cache.half().float())
    torch.testing.assert_close(narrow, wide, atol=1e-6, rtol=1e-6)
