"""A step's draws, with the check of its drafts.

A choice has a row of logits for its last token, and one for each token of its draft. Each row is
drawn from just as a plain step would, and the next row counts only if the draw was the draft's
token. So a draft decides how many tokens a step gives, and never which.

A grammar, a penalty or a ban makes a draw depend on the one before. Such a choice has its rows
drawn in turn, which needs no state to be rolled back. All other rows are drawn at once.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from volery.workers.devices import DeviceEvent, upload
from volery.workers.engine.sampling.choice import Choice
from volery.workers.engine.sampling.sampler import Draw, Drawn, Sampler

Row = tuple[Choice, int]  # with the number of draft tokens before it


class Drawing:
    def __init__(
        self, sampler: Sampler, logits: Tensor, drafts: dict[Choice, Sequence[int]]
    ) -> None:
        """It queues the first draws, and does not wait for them."""
        self._sampler, self._logits, self._drafts = sampler, logits, drafts
        self._rows: list[Row] = [
            (choice, i)
            for choice, draft in drafts.items()
            for i in range(1 if choice.sampling.has_history else 1 + len(draft))
        ]
        self._drawn = self._sample()

    @property
    def token_ids(self) -> Tensor:
        """On the device. With no drafts, there is one for each choice."""
        return self._drawn.token_ids

    def __iter__(self) -> Iterator[tuple[Choice, Draw]]:
        """Once the device has caught up. A draw must be emitted before the next is taken."""
        while True:
            due: dict[Choice, int] = {}
            for (choice, i), draw in zip(self._rows, self._drawn.read(), strict=True):
                if choice.ended or (i and not choice.sampling.has_history and choice not in due):
                    continue
                yield choice, draw
                due.pop(choice, None)
                draft = self._drafts[choice]
                if i < len(draft) and draft[i] == draw.token_id:
                    due[choice] = i + 1
            self._rows = [row for row in due.items() if not row[0].ended]
            if not self._rows:
                return
            self._drawn = self._sample()
            DeviceEvent(self._logits.device).wait()

    def _sample(self) -> Drawn:
        if len(self._rows) < len(logits := self._logits):
            sizes = (1 + len(draft) for draft in self._drafts.values())
            firsts = dict(zip(self._drafts, accumulate(sizes, initial=0), strict=False))
            places = [firsts[choice] + i for choice, i in self._rows]
            logits = logits[upload(places, torch.long, logits.device)]
        states = [
            x.sampling.ahead(i) if i and not x.sampling.has_history else x.sampling
            for x, i in self._rows
        ]
        return self._sampler.sample(logits, states)
