"""Lets a CUDA build of torch compile for an H100 that is not there.

It answers inductor's questions about the card, and compiles Triton's kernels without the trial
launches that would choose among their configurations. It leans on the internals of the torch that
requirements.txt names.
"""

import os
import subprocess
import sysconfig
from pathlib import Path
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

H100 = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    regs_per_multiprocessor=1 << 16,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    shared_memory_per_block_optin=227 << 10,
    L2_cache_size=50 << 20,
    total_memory=80 << 30,
)


def set_up_toolkit(folder):
    """The headers are pip's. An empty library stands in for the driver's, which is never called."""
    os.environ["CUDA_HOME"] = str(Path(sysconfig.get_path("purelib")) / "nvidia" / "cu13")
    os.environ["LIBRARY_PATH"] = str(folder)
    command = ["c++", "-shared", "-x", "c++", os.devnull, "-o", folder / "libcuda.so"]
    subprocess.run(command, check=True)


def pretend():
    _describe_the_card()
    _launch_nothing()


def _always(value):
    return lambda *_, **__: value


def _describe_the_card():
    import torch.utils._triton
    from torch._dynamo.device_interface import CudaInterface

    limits = {
        "max_shared_mem": H100.shared_memory_per_block_optin,
        "multiprocessor_count": H100.multi_processor_count,
    }
    triton.runtime.driver.set_active(
        SimpleNamespace(
            utils=SimpleNamespace(get_device_properties=_always(limits)),
            get_current_target=_always(GPUTarget("cuda", 90, H100.warp_size)),
            get_current_device=_always(0),
            get_current_stream=_always(0),
        )
    )
    torch.utils._triton.has_triton = _always(True)
    answers = {
        "get_device_properties": H100,
        "get_device_capability": (H100.major, H100.minor),
        "get_compute_capability": 90,
        "is_bf16_supported": True,
        "current_device": 0,
        "exchange_device": 0,
        "maybe_exchange_device": 0,
        "synchronize": None,
    }
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        for name in answers.keys() & dir(owner):
            setattr(owner, name, _always(answers[name]))


def _launch_nothing():
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.compiler.compiler import CompiledKernel

    def keep_first_configurations(codegen):
        names = {}
        exec(codegen.kernel_autotune_defs.getvalue(), names)
        names["async_compile"].wait(names)
        for kernel in names.values():
            if isinstance(kernel, CachingAutotuner):
                kernel.save_gpu_kernel(0, kernel.launchers[0])

    PythonWrapperCodegen.generate_and_run_autotune_block = keep_first_configurations
    CompiledKernel._init_handles, CompiledKernel.run = _always(None), None
    CachingAutotuner._dynamic_scale_rblock = _always(None)
    triton_helpers.set_driver_to_gpu = _always(None)
