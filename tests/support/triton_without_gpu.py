"""Runs as a script, because Triton chooses between interpreter and compiler at import.

Its arguments are `interpret` or `compile`, and a JSON list of that function's argument lists.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from volery.kernels.checks import QUANTISING_CASES, cases_of, check_fp8_kernels, check_kernels
from volery.kernels.gpu.kernels import TritonKernels

from support.shapes import AWKWARD, PUBLISHED

COMPILED = [(name, "bfloat16") for name in PUBLISHED]
COMPILED += [(x, dtype) for x in ("Qwen3-0.6B", "MiniLM") for dtype in ("float16", "float32")]


class Compiling(TritonKernels):
    def __init__(self, dtype, arch):
        super().__init__(torch.device("cpu"), dtype)
        self.target = GPUTarget("cuda", arch, 32)
        self.hopper, self.multiplies_fp8, self.rows = arch == 90, arch >= 89, []

    def launch(self, kernel, grid, *args, **options):
        for arg in args:
            if isinstance(arg, torch.Tensor) and arg.dtype == torch.long:
                arg.zero_()  # nothing runs, and the caller indexes with what it would have written
        constants = {name: options.pop(name) for name in kernel.arg_names[len(args) :]}
        signature = dict(zip(kernel.arg_names, map(mangle_type, args), strict=False))
        signature |= dict.fromkeys(constants, "constexpr")
        # A GPU's tensors are aligned, and the compiler's choices depend on knowing it.
        aligned = [i for i, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        attrs = {(i,): [["tt.divisibility", 16]] for i in aligned}
        source = ASTSource(kernel, signature, constants, attrs)
        compiled = triton.compile(source, target=self.target, options=options)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(compiled.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
            usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
        self.rows.append(
            {
                "kernel": kernel.__name__,
                "prefill": kernel.__name__ in ("prefill", "two_way"),
                "registers": int(usage["REG"]),
                "spilled": int(usage["STACK"]) + int(usage["LOCAL"]),
                "shared": compiled.metadata.shared,
                "wgmma": "wgmma" in compiled.asm["ptx"],
            }
        )


def round_fp8_as_a_gpu_does():
    """The interpreter's own cast drops the carry when a value rounds up to a power of two."""
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def exact(values, source, target, rounding):
        if target != triton.language.float8e4nv:
            return convert(values, source, target, rounding)
        rounded = torch.tensor(values).clamp(-448, 448).to(torch.float8_e4m3fn)
        return rounded.view(torch.uint8).numpy()

    interpreter._convert_float = exact


def cases(shape):
    """The shapes with experts leave to the others the kernels that every model has."""
    special = "quantised_linear", "experts", "delta_net", "attention", "rope_store", "gelu"
    return {name: x for name, x in cases_of(shape).items() if name in special or not shape.routing}


def _is_plain(shape):
    return not (shape.routing or shape.weights or shape.int8_kv or shape.lora_rank)


def interpret(name, dtype):
    round_fp8_as_a_gpu_does()
    kernels = TritonKernels(torch.device("cpu"), getattr(torch, dtype))
    results = check_kernels(kernels, shape := AWKWARD[name], cases(shape))
    if shape.weights and shape.weights.format == "fp8":
        kernels.multiplies_fp8 = True
        results += check_kernels(kernels, replace(shape, routing=None))
    if _is_plain(shape):
        results += check_fp8_kernels(kernels, shape)
    return {r.kernel: r.problem for r in sorted(results, key=lambda x: bool(x.problem))}


def compile(name, dtype, arch):
    kernels = Compiling(getattr(torch, dtype), arch)
    quantising = QUANTISING_CASES if arch >= 89 and _is_plain(PUBLISHED[name]) else {}
    for case in (cases(PUBLISHED[name]) | quantising).values():
        case(kernels, PUBLISHED[name])
    return kernels.rows


if __name__ == "__main__":
    action = {"interpret": interpret, "compile": compile}[sys.argv[1]]
    print(json.dumps([action(*job) for job in json.loads(sys.argv[2])]))
