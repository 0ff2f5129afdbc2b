"""Which layers keep their keys and values in which pages.

A model with windows or recurrent layers draws all that it caches from one pool of equal pages. A
block of tokens has one page for all the layers that see everything, which is table 0. The layers
with a window fill as many more pages as they need, each with a table of its own, and give those up
early.
"""

from collections.abc import Sequence
from typing import NamedTuple

from volery.workers.models.layers.spec import LayerSpec


class Place(NamedTuple):
    table: int
    offset: int  # within a page, in the units of its width


class PagePlan(NamedTuple):
    width: int  # of a page: the elements of one token's keys
    places: tuple[Place, ...]  # for each layer
    window: int  # the widest
    has_full_layers: bool

    @property
    def num_window_tables(self) -> int:
        return max(place.table for place in self.places)


def plan_pages(layers: Sequence[LayerSpec]) -> PagePlan:
    full, windowed = (
        [x.kv_width for x in layers if bool(x.window) == kind] for kind in (False, True)
    )
    width = sum(windowed)
    if any(full):  # a little wider, if windowed layers then fill a page exactly
        largest = max(windowed, default=1)
        width = sum(full) + -sum(full) % largest
    places: list[Place] = []
    free = {False: Place(0, 0), True: Place(1, 0)}
    for layer in layers:
        if layer.kv_from is not None:
            places.append(places[layer.kv_from])
            continue
        table, offset = free[bool(layer.window)]
        if offset + layer.kv_width > width:
            table, offset = table + 1, 0
        places.append(Place(table, offset))
        free[bool(layer.window)] = Place(table, offset + layer.kv_width)
    return PagePlan(width, tuple(places), max(x.window for x in layers), any(full))
