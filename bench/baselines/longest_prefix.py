"""The longest-prefix-match queue, which Feather is measured against."""

from volery.workers.engine.scheduling.queue import FcfsQueue
from volery.workers.kv.blocks import BlockManager
from volery.workers.kv.sequence import Sequence


class LongestPrefixQueue(FcfsQueue):
    """Whoever has the most tokens in the cache goes next, and of those the oldest.

    The queue is matched afresh at each step, and again whenever a cold prompt has started, so that
    the rest of its group can follow it in the same step.
    """

    def __init__(self, blocks: BlockManager) -> None:
        super().__init__()
        self._blocks = blocks
        self._order: list[Sequence] = []  # best last

    def next(self) -> Sequence | None:
        while self._order and self._order[-1] not in self._waiting:
            self._order.pop()
        if not self._order:
            self._order = sorted(self._waiting, key=self._blocks.num_cached_tokens, reverse=True)[
                ::-1
            ]
        return self._order[-1]

    def start(self, sequence: Sequence) -> None:
        super().start(sequence)
        if 2 * sequence.num_computed < sequence.num_prompt_tokens:
            self._order = []

    def observe(self, seconds: float, decoding: bool) -> None:
        self._order = []
