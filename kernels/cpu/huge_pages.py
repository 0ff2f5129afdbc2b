"""Memory for weights, in huge pages where the system gives them on request.

A decode step reads every weight once. In pages of 4 KiB that is a walk of the page tables each few
hundred nanoseconds, which is dear in a virtual machine. Most matrices are smaller than a huge page,
so they lie end to end in large mappings.
"""

import contextlib
import mmap

import torch
from torch import Tensor

_MAPPING_BYTES = 128 << 20
_ALIGNMENT = 64


class HugePages:
    """A mapping takes memory as it is filled, and is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._mapping = mmap.mmap(-1, 1)
        self._used = 1

    def copy(self, tensor: Tensor) -> Tensor:
        """A contiguous one."""
        if self._used + tensor.nbytes > len(self._mapping):
            size = max(tensor.nbytes, _MAPPING_BYTES)
            self._mapping, self._used = mmap.mmap(-1, size, mmap.MAP_PRIVATE), 0
            with contextlib.suppress(AttributeError, OSError):  # only Linux has them, and not each
                self._mapping.madvise(mmap.MADV_HUGEPAGE)
        flat = torch.frombuffer(
            self._mapping, dtype=tensor.dtype, count=tensor.numel(), offset=self._used
        )
        self._used += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        return flat.view(tensor.shape).copy_(tensor)
