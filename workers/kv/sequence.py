"""One choice of a request, as the scheduler and the block manager see it."""

from array import array
from collections.abc import Iterable

from volery.protos.api.request import KvPeer, Precedence


class Sequence:
    """Tokens, and how many of them have KV. There is no prefill or decode phase:

    token_ids:  [ prompt ............ | output ..... ] [ pending ]
                [ num_computed ............ ] [ what the next steps catch up with ]

    A token is pending from when its step is scheduled until its value is known.
    """

    __slots__ = (
        "adapter",
        "adapter_slot",
        "block_hashes",
        "block_ids",
        "first_window_block",
        "has_tenant",
        "max_length",
        "namespace",
        "num_cached_tokens",
        "num_computed",
        "num_pending",
        "num_prompt_tokens",
        "num_published",
        "num_scored",
        "ordered",
        "owner",
        "peer",
        "pinned_blocks",
        "precedence",
        "reply_start",
        "state_slot",
        "token_ids",
        "window_pages",
    )

    def __init__(
        self,
        prompt_ids: Iterable[int],
        max_tokens: int,
        namespace: bytes = b"",
        score_prompt: bool = False,
    ) -> None:
        self.token_ids = array("i", prompt_ids)
        self.num_prompt_tokens = len(self.token_ids)
        self.max_length = self.num_prompt_tokens + max_tokens
        self.namespace = namespace
        self.adapter, self.adapter_slot = "", -1  # its digest; its place on the device
        self.num_computed = 0  # counts the steps that are scheduled, run yet or not
        self.num_pending = 0
        # Prompt positions whose logits need no more attention. A cache hit may not go past them,
        # because a skipped position has no logits.
        self.num_scored = 0 if score_prompt else self.num_prompt_tokens - 1
        self.num_cached_tokens: int | None = None  # the cache hit at its first admission

        self.owner, self.has_tenant = "", False  # see shares.py
        self.ordered = False  # it must start in its order of arrival
        self.precedence = Precedence()
        self.pinned_blocks = 0  # of its cached prefix, to be kept for it while it waits
        self.peer: KvPeer | None = None  # that has more of its prefix; it is asked once

        self.block_ids = array("i")
        self.block_hashes: list[int] = []  # of its full blocks, as far as they were needed
        self.num_published = 0  # leading blocks that the prefix cache knows

        # Only hybrid.py's models need these.
        self.reply_start = self.num_prompt_tokens - 1  # where its generation prompt starts
        self.state_slot = 0
        self.window_pages = array("i")  # block by block, a page for each window table
        self.first_window_block = 0

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self.num_pending

    @property
    def num_skippable(self) -> int:
        """The tokens that may come from the cache. The last one always runs, for its logits."""
        if self.num_scored < self.num_prompt_tokens - 1:
            return self.num_scored
        return len(self.token_ids) - 1
