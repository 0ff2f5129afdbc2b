"""Stand-ins for a CUDA graph on the CPU.

`record_tape` is as strict as a capture. It keeps a function's operations with the very tensors and
numbers that they were given, and a replay runs those and no Python of the function's. So a value
that is read on the host is refused, and a buffer that is swapped for another gives a wrong result.
"""

import ctypes

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from volery.workers.devices import CudaGraph

aten = torch.ops.aten


class HostAccess(RuntimeError):
    """CUDA raises a RuntimeError too."""


class _NoTransfers(TorchFunctionMode):
    """On a CPU, these reach no operator."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "__array__", "cpu", "tensor", "as_tensor"):
            raise HostAccess(f"{func.__name__} during a capture")
        return func(*args, **kwargs or {})


class _Tape(TorchDispatchMode):
    def __init__(self, undoable=False):
        super().__init__()
        self.operations, self.overwritten, self._undoable = [], [], undoable

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if _reads_values(func, args):
            raise HostAccess(f"{func} during a capture")
        if self._undoable:
            for formal, actual in zip(func._schema.arguments, args, strict=False):
                if formal.alias_info and formal.alias_info.is_write:
                    self.overwritten += [(x, x.clone()) for x in _tensors(actual)]
        result = func(*args, **kwargs)
        if not func.is_view:
            self.operations.append((func, args, kwargs, _tensors(result)))
        return result

    @torch.inference_mode()
    def replay(self):
        for func, args, kwargs, buffers in self.operations:
            for buffer, value in zip(buffers, _tensors(func(*args, **kwargs)), strict=True):
                if value is not buffer:
                    buffer.copy_(value)


def _reads_values(func, args):
    if func in (aten.index.Tensor, aten.index_put_.default):
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def record_tape(run):
    """Like CUDA's recorder it calls the function twice, and has the effect of one call."""
    with _Tape(undoable=True) as warm_up:
        run()
    for tensor, before in reversed(warm_up.overwritten):
        tensor.copy_(before)
    with _NoTransfers(), _Tape() as tape:
        run()
    return CudaGraph(tape.replay)


def record_call(run):
    """For compiled graphs, whose kernels no tape sees: a replay calls the function again.

    A callback stands in for cuGraphLaunch.
    """

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    def launch(graph, stream):
        with torch.inference_mode():
            run()
        return 0

    run()
    return CudaGraph(lambda: launch(0, 0), ctypes.cast(launch, ctypes.c_void_p).value, 1)
