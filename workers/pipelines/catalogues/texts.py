"""A column of texts that can be compared at the speed of numbers."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest


class Texts(NamedTuple):
    values: NDArray[np.object_]
    hashes: NDArray[np.int64]  # two texts count as equal if these are

    @classmethod
    def of(cls, texts: Iterable[str]) -> "Texts":
        values = np.fromiter(texts, object)
        hashes = np.fromiter((xxh3_64_intdigest(x.encode()) for x in values), np.uint64)
        return cls(values, hashes.view(np.int64))

    def changed(self, keep: NDArray[np.bool_], added: "Texts | None") -> "Texts":
        parts = [Texts(self.values[keep], self.hashes[keep]), *([added] if added else [])]
        return Texts(*map(np.concatenate, zip(*parts, strict=True)))
