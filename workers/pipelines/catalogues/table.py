"""A catalogue's items and fields, by columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.common.pipelines.catalogue import Rows
from volery.protos.api.errors import SetupError
from volery.protos.pipeline.schema import FieldType
from volery.workers.pipelines.catalogues.texts import Texts
from volery.workers.pipelines.catalogues.vectors import Vectors

Column = NDArray[np.float64] | Texts | Vectors
Arrays = dict[str, Tensor]  # on the host, as the disk cache keeps them

_ITEMS = "(items)"  # no field can have this name


@dataclass(eq=False)
class Table:
    items: Texts  # an item has one row for each of its semantic ids
    fields: dict[str, Column]

    def __post_init__(self) -> None:
        self._by_item = np.argsort(self.items.hashes, kind="stable")
        self._sorted = self.items.hashes[self._by_item]
        repeats = np.flatnonzero(np.diff(self._sorted) == 0)
        self.num_items = len(self) - len(repeats)
        self._shared_rows = self._by_item[np.union1d(repeats, repeats + 1)]  # item by item

    def __len__(self) -> int:
        return len(self.items.values)

    @staticmethod
    def arrays_of(rows: Rows) -> Arrays:
        arrays = {name: torch.from_numpy(x) for name, x in rows.vectors.items()}
        for name, cells in ({_ITEMS: rows.items} | rows.fields).items():
            if isinstance(cells[0], str):
                arrays[name] = torch.from_numpy(Texts.of(cells).hashes)
                arrays[f"{name} texts"] = pack(cells)
            else:
                arrays[name] = torch.tensor(cells, dtype=torch.float64)
        return arrays

    @classmethod
    def of(cls, arrays: Arrays, kinds: Mapping[str, FieldType], device: torch.device) -> "Table":
        def texts(name: str) -> Texts:
            return Texts(np.fromiter(unpack(arrays[f"{name} texts"]), object), arrays[name].numpy())

        def column(name: str) -> Column:
            if kinds[name] == "vector":
                return Vectors.of(arrays[name].to(device))
            return texts(name) if kinds[name] == "text" else arrays[name].numpy()

        return cls(texts(_ITEMS), {name: column(name) for name in kinds})

    def first_rows(self, items: Sequence[str]) -> list[int | None]:
        """None for an unknown item."""
        return [int(self._by_item[a]) if a < b else None for a, b in self._ranges(items)]

    def without(self, items: Sequence[str]) -> NDArray[np.bool_]:
        """A mask of the other items' rows."""
        mask = np.ones(len(self), bool)
        for first, end in self._ranges(items):
            mask[self._by_item[first:end]] = False
        return mask

    def first_of_each_item(self, mask: NDArray[np.bool_] | None) -> NDArray[np.bool_] | None:
        """Narrows a mask of the rows, in which None is all of them."""
        if self.num_items == len(self):
            return mask
        firsts = np.ones(len(self), bool) if mask is None else mask.copy()
        hashes = self.items.hashes[rows := self._shared_rows[firsts[self._shared_rows]]]
        firsts[rows[1:][hashes[1:] == hashes[:-1]]] = False
        return firsts

    def cells(self, field: str | None, rows: list[int]) -> list[Any]:
        """With no field, the items."""
        column = self.items if field is None else self.fields[field]
        if isinstance(column, Vectors):
            return column.take(rows).tolist()
        return (column.values if isinstance(column, Texts) else column)[rows].tolist()

    def changed(self, keep: NDArray[np.bool_], added: "Table | None") -> "Table":
        """The rows that are kept, and then those that are added. Raises SetupError."""
        fields: dict[str, Column] = {}
        for name, column in self.fields.items():
            more: Any = added.fields[name] if added else None
            if isinstance(column, Vectors) and more and more.width != column.width:
                raise SetupError(f"{name} has {more.width} numbers; the others' {column.width}")
            if isinstance(column, np.ndarray):
                fields[name] = np.concatenate([column[keep], more if added else []])
            else:
                fields[name] = column.changed(keep, more)
        return Table(self.items.changed(keep, added.items if added else None), fields)

    def _ranges(self, items: Sequence[str]) -> "zip[tuple[int, int]]":
        hashes = Texts.of(map(str.strip, items)).hashes
        firsts, ends = (self._sorted.searchsorted(hashes, side) for side in ("left", "right"))
        return zip(firsts.tolist(), ends.tolist(), strict=True)


def pack(value: object) -> Tensor:
    return torch.frombuffer(bytearray(msgpack.packb(value)), dtype=torch.uint8)


def unpack(packed: Tensor) -> Any:
    return msgpack.unpackb(packed.numpy().data)
