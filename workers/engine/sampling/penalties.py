"""Penalties and logit bias, kept on the device from one step to the next.

Each token that a choice penalises has one entry: its id, the factor of the repetition penalty, and
a shift that holds the bias less the presence and frequency penalties. A drawn token changes one
entry, so a step uploads one entry for each choice, however long its history is.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from volery.kernels.interface import PenaltyRows
from volery.kernels.reference import Kernels
from volery.protos.api.sampling import SamplingParams
from volery.workers.devices import upload_together

_LEAST_ENTRIES = 256  # of a row of the table

Entry = tuple[int, int, float, float]  # its place in its row, the token, the factor and the shift


class Penalties:
    """One choice's entries, on the host. An entry never changes its place."""

    def __init__(self, params: SamplingParams, prompt_ids: Iterable[int]) -> None:
        self._params = params
        self._bias = dict(params.logit_bias)
        seen = set(prompt_ids) if params.repetition_penalty != 1 else set()
        self._only_biased = self._bias.keys() - seen
        self._counts: dict[int, int] = {}  # in the output
        self.places = {token: i for i, token in enumerate(seen | self._only_biased)}
        self.changed: dict[int, Entry] = {}  # by token, since the table took them

    @classmethod
    def of(cls, params: SamplingParams, prompt_ids: Iterable[int]) -> "Penalties | None":
        """None if the parameters change no score."""
        shifts = params.logit_bias or params.presence_penalty or params.frequency_penalty
        return cls(params, prompt_ids) if shifts or params.repetition_penalty != 1 else None

    def record(self, token_id: int) -> None:
        p, places = self._params, self.places
        count = self._counts[token_id] = self._counts.get(token_id, 0) + 1
        shift = self._bias.get(token_id, 0) - p.presence_penalty - p.frequency_penalty * count
        place = places.setdefault(token_id, len(places))
        self.changed[token_id] = place, token_id, p.repetition_penalty, shift

    def entries(self) -> NDArray[np.float64]:
        """All of them, as rows."""
        p, places = self._params, self.places
        rows = np.zeros((len(places), 4))
        rows[:, 0], rows[:, 1] = np.arange(len(places)), np.fromiter(places, np.int64)
        rows[:, 2] = p.repetition_penalty
        rows[[places[x] for x in self._only_biased - self._counts.keys()], 2] = 1
        rows[[places[x] for x in self._bias], 3] = [*self._bias.values()]
        counts = np.fromiter(self._counts.values(), np.int64)
        rows[[places[x] for x in self._counts], 3] -= (
            p.presence_penalty + p.frequency_penalty * counts
        )
        return rows


class PenaltyTable:
    """A row of entries on the device for each choice in the batch.

    A choice keeps its row until another needs it. One that comes back, as after a preemption,
    fills a row anew.
    """

    def __init__(self, kernels: Kernels, max_running: int, vocab_size: int) -> None:
        self._kernels, self._vocab_size = kernels, vocab_size
        self._rows: dict[Penalties, int] = {}
        self._free = list(range(max_running))
        self._ids = torch.empty(max_running, 0, dtype=torch.int32, device=kernels.device)
        self._terms = torch.empty(max_running, 0, 2, dtype=torch.float32, device=kernels.device)

    def apply(self, logits: Tensor, choices: Sequence[Penalties | None]) -> None:
        """Change each row of `logits` by its choice's entries."""
        batch = {x: i for i, x in enumerate(choices) if x and x.places}
        if not batch:
            return
        lengths = [len(x.places) for x in batch]
        self._grow(longest := max(lengths))
        rows, stale = self._stale_entries(batch)
        columns = np.array([[*batch.values()], rows, lengths], np.int32)
        arrays: list[NDArray[Any]] = [
            columns,
            stale[:, 0].astype(np.int64),
            stale[:, 1].astype(np.int32),
            stale[:, 2:].astype(np.float32),
        ]
        named, places, ids, terms = upload_together(arrays, logits.device)
        self._ids.view(-1).index_copy_(0, places, ids)
        self._terms.view(-1, 2).index_copy_(0, places, terms)
        self._kernels.penalize(logits, PenaltyRows._make([*named, longest]), self._ids, self._terms)

    def _stale_entries(self, batch: dict[Penalties, int]) -> tuple[list[int], NDArray[np.float64]]:
        """Each choice's row, and the entries that the table lacks, placed in the flat table."""
        width, rows, newcomers = self._ids.shape[1], [], []
        changes: list[float] = []
        for choice in batch:
            if (row := self._rows.get(choice)) is None:
                self._rows[choice] = row = self._take_row(batch)
                newcomers.append(choice.entries() + np.array([row * width, 0, 0, 0]))
            else:
                for place, token, factor, shift in choice.changed.values():
                    changes += row * width + place, token, factor, shift
            choice.changed.clear()
            rows.append(row)
        return rows, np.concatenate([np.fromiter(changes, np.float64).reshape(-1, 4), *newcomers])

    def _take_row(self, batch: dict[Penalties, int]) -> int:
        if not self._free:
            self._free = [self._rows.pop(x) for x in self._rows.keys() - batch.keys()]
        return self._free.pop()

    def _grow(self, entries: int) -> None:
        if entries > (width := self._ids.shape[1]):
            more = min(max(2 * entries, _LEAST_ENTRIES), self._vocab_size) - width
            self._ids = torch.nn.functional.pad(self._ids, (0, more))
            self._terms = torch.nn.functional.pad(self._terms, (0, 0, 0, more))
