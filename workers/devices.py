"""What keeps the host from waiting for a GPU: queued copies, events, and CUDA graphs.

On a CPU, work is done by the time that its call returns, and the same names do no more than that.
"""

import contextlib
import ctypes
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from volery.kernels.cpu.kernels import torch_on_kernel_threads
from volery.workers.host import usable_cores, usable_memory

_TORCH_TYPES = {
    np.bool_: torch.bool,
    np.int32: torch.int32,
    np.int64: torch.int64,
    np.float32: torch.float32,
    np.float64: torch.float64,
}
_own = threading.local()


def upload(values: ArrayLike | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may wait for all that is queued before it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def upload_together(arrays: Sequence[NDArray[Any]], device: torch.device) -> list[Tensor]:
    """In one copy. Each result starts on a cache line, as compiled kernels expect."""
    *starts, total = accumulate((math.ceil(x.nbytes / 64) * 64 for x in arrays), initial=0)
    on_host = torch.empty(total, dtype=torch.uint8, pin_memory=device.type == "cuda")
    memory = on_host.numpy()
    for at, array in zip(starts, arrays, strict=True):
        memory[at : at + array.nbytes] = array.ravel().view(np.uint8)
    packed = on_host.to(device, non_blocking=True)
    return [
        packed[at : at + x.nbytes].view(_TORCH_TYPES[x.dtype.type]).view(x.shape)
        for at, x in zip(starts, arrays, strict=True)
    ]


def download(tensor: Tensor) -> Tensor:
    """Its values are there once a later DeviceEvent has been reached."""
    return tensor.to("cpu", non_blocking=True, copy=True)


def round_up(count: int) -> int:
    """The size that a CUDA graph pads to: 1, 2, 3, 4, 6, 8, 12 and so on up to 256, then steps of
    64 up to 1,024, and then eight steps to each doubling."""
    power = 1 << (count - 1).bit_length()
    step = max(power // 4, 1) if power <= 256 else max(power // 16, 64)
    return math.ceil(count / step) * step


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """By norm, so that a sum in another order hardly counts. What is not finite must be equal."""
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    error = torch.where(same, 0, actual - expected).norm()
    scale = expected.nan_to_num(0, 0, 0).norm().clamp(min=1e-30)
    return (error / scale).nan_to_num(math.inf, math.inf).item()


class DeviceMemory(NamedTuple):
    total_bytes: int
    free_bytes: int
    own_bytes: int  # held by this process


def device_memory(device: torch.device) -> DeviceMemory:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        context = 700_000_000  # CUDA's and cuBLAS's own, which torch does not count
        return DeviceMemory(total, free, torch.cuda.memory_reserved(device) + context)
    return DeviceMemory(*usable_memory(), psutil.Process().memory_info().rss)


def check_usable(device: torch.device) -> None:
    """Raises after the kind of CUDA error that only the end of the process clears."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@contextlib.contextmanager
def on_free_cores() -> Iterator[None]:
    """Compute with no more threads than there are cores that this process may use, and gets."""
    with torch_on_kernel_threads(usable_cores()):
        yield


@contextlib.contextmanager
def beside_the_steps(device: torch.device) -> Iterator[None]:
    """For a thread that only copies. It gets a stream of its own, and no team of threads."""
    stream = None
    if device.type == "cuda":
        # Kept, since torch caches memory by stream. Those of the usual priority may be capturing.
        stream = _own.stream = getattr(_own, "stream", None) or torch.cuda.Stream(device, -1)
    with (
        torch.cuda.stream(stream) if stream else contextlib.nullcontext(),
        torch_on_kernel_threads(1),
        torch.inference_mode(),
    ):
        yield


class DeviceEvent:
    """The present end of a device's queue."""

    def __init__(self, device: torch.device) -> None:
        self.made = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "DeviceEvent") -> float:
        """On the device's clock. This event must have been reached."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1e3
        return self.made - earlier.made


class CudaGraph(NamedTuple):
    replay: Callable[[], object]  # it also keeps the graph alive
    launch: int = 0  # for C++: the address of an `int launch(void* graph, void* stream)`
    graph: int = 0


# Runs a function, and records what it does on the device. The function must bear repeating, read no
# value on the host, and leave its results in buffers that exist beforehand.
Recorder = Callable[[Callable[[], object]], CudaGraph]


def cuda_recorder() -> Recorder:
    """Its graphs share one pool of memory, so no two of them may run at the same time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p).value or 0

    def record(run: Callable[[], object]) -> CudaGraph:
        # Kernels load at their first launch, which a capture forbids. On the capture's stream, this
        # run would put cuBLAS's workspace outside the pool, where the end of any graph frees it.
        run()
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(stream):  # unlike torch.cuda.graph, this does not wait
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    run()
                except BaseException:
                    with contextlib.suppress(RuntimeError):  # it would hide the cause
                        graph.capture_end()
                    raise
                graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(stream)
        return CudaGraph(graph.replay, launch, graph.raw_cuda_graph_exec())

    return record


class Streams:
    """Queues of one GPU that run side by side. Number 0 is the thread's own."""

    def __init__(self, count: int) -> None:
        self.queues = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(count))]
        self._forked: set[int] = set()

    def enter(self, number: int) -> None:
        """Later work goes there. Stream 0 waits for the others, and they for what it had before."""
        if not number:
            while self._forked:
                self.queues[0].wait_stream(self.queues[self._forked.pop()])
        elif number not in self._forked:
            self.queues[number].wait_stream(self.queues[0])
            self._forked.add(number)
        torch.cuda.set_stream(self.queues[number])
