"""What keeps the host from waiting for a GPU: queued copies, marks in the queue, and CUDA graphs.

On a CPU, work is done by the time that its call returns, and the same names do no more than that.
"""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def upload(values: Sequence[float] | Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A copy from memory that is not pinned may wait for all that is queued before it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def download(tensor: Tensor) -> Tensor:
    """Its values are there once a later Mark has been reached."""
    return tensor.to("cpu", non_blocking=True)


class Mark:
    """The present end of a device's queue."""

    def __init__(self, device: torch.device) -> None:
        self.made = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """On the device's clock. This mark must have been reached."""
        if self._event and earlier._event:
            return earlier._event.elapsed_time(self._event) / 1e3
        return self.made - earlier.made


class Recording(NamedTuple):
    replay: Callable[[], object]  # it also keeps the graph alive
    outputs: list[Tensor]  # what each replay overwrites
    launch: int = 0  # for C++: the address of an `int launch(void* graph, void* stream)`
    graph: int = 0


# Runs a function once, and records what it does on the device. The function must bear repeating.
Recorder = Callable[[Callable[[], list[Tensor]]], Recording]


def cuda_recorder() -> Recorder:
    """Its graphs share one pool of memory, as they never run at the same time."""
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    launch = ctypes.cast(ctypes.CDLL("libcuda.so.1").cuGraphLaunch, ctypes.c_void_p).value or 0

    def record(run: Callable[[], list[Tensor]]) -> Recording:
        graph = torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # unlike torch.cuda.graph, this does not wait
            run()  # kernels load at their first launch, which a capture forbids
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                outputs = run()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return Recording(graph.replay, outputs, launch, graph.raw_cuda_graph_exec())

    return record
