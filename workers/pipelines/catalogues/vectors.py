"""A vector for each of a catalogue's rows, on the device."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MOST_ADDED, _LEAST_LIVE = 0.125, 0.75  # shares of the base, beyond which it is made anew


class Segment(NamedTuple):
    matrix: Tensor  # float32; it has a row at least, as a graph takes no empty dimension
    inverse_norms: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Segment":
        matrix = matrix if len(matrix) else matrix.new_zeros(1, matrix.shape[1])
        return cls(matrix, 1 / torch.linalg.vector_norm(matrix, dim=1).clamp(min=1e-12))


@dataclass(frozen=True, eq=False)
class Vectors:
    """A small change must not copy gigabytes. So versions share a base, in which each leaves some
    vectors unused, and have a second segment for the rows that were added since."""

    base: Segment
    added: Segment
    places: NDArray[np.int64]  # of each row, in the two segments end to end; they ascend

    @classmethod
    def of(cls, matrix: Tensor) -> "Vectors":
        return cls(Segment.of(matrix), Segment.of(matrix[:0]), np.arange(len(matrix)))

    @property
    def width(self) -> int:
        return self.base.matrix.shape[1]

    def take(self, rows: list[int] | slice) -> Tensor:
        places, size = self.places[rows], len(self.base.matrix)
        found = self.base.matrix[places.clip(max=size - 1)]
        later = np.flatnonzero(places >= size)
        found[torch.from_numpy(later)] = self.added.matrix[places[later] - size]
        return found

    def changed(self, keep: NDArray[np.bool_], added: "Vectors | None") -> "Vectors":
        places, size = self.places[keep], len(self.base.matrix)
        in_base = places[places < size]
        later = self.added.matrix[places[len(in_base) :] - size]
        if added:
            later = torch.cat([later, added.base.matrix])
        places = np.concatenate([in_base, size + np.arange(len(later))])
        result = Vectors(self.base, Segment.of(later), places)
        if len(later) > _MOST_ADDED * size or len(in_base) < _LEAST_LIVE * size:
            return Vectors.of(result.take(slice(None)))
        return result

    def by_place(self, rows: NDArray[np.bool_] | None) -> NDArray[np.bool_]:
        """A mask of the rows, or of all, as one of the two segments."""
        mask = np.zeros(len(self.base.matrix) + len(self.added.matrix), bool)
        mask[self._used] = True if rows is None else rows
        return mask

    @cached_property
    def _used(self) -> slice | NDArray[np.bool_]:
        if not len(self.places) or self.places[-1] < len(self.places):
            return slice(len(self.places))
        used = np.zeros(len(self.base.matrix) + len(self.added.matrix), bool)
        used[self.places] = True
        return used
