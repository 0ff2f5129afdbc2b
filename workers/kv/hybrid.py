"""The prefix cache of a model that needs more than a prefix's blocks to go on from it.

That more is an *extra*: a run of pages that hangs on a block. For windows.py it is the block's KV
in the layers with a window, and for snapshots.py the recurrent state at the block's end. A hit ends
at the last block that has the extras that it needs.

Extras are large, so only those at a sequence's *stops* are wanted. The others are evicted first. A
stop is a number of blocks after which a later request is likely to part from this one:

    a branch        where it parts from what is cached, or from a prompt that waits
    the reply       each block from the generation prompt's start to the prompt's end, since
                    templates rewrite that part once the turn is history
    the answer      its last full block
"""

from array import array
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable

from volery.protos.wire.block_hash import block_hash, extra_hash, resumable_depth, shared_depth
from volery.workers.kv.blocks import BlockManager, Extra, Landing, Prefix
from volery.workers.kv.pages import Pages
from volery.workers.kv.sequence import Sequence


class HybridBlocks(BlockManager):
    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        hash_block: "Callable[[int, array[int]], int]" = block_hash,
    ) -> None:
        super().__init__(num_blocks, block_size, hash_block)
        self._extra_pages: Pages = self._pages
        self._extras: dict[Prefix, Extra] = {}
        self._by_page: dict[int, Extra] = {}
        self._waiting: dict[Sequence, int] = {}  # each one's blocks that `_demand` counts
        self._demand: Counter[int] = Counter()  # by hash
        self._stops: dict[Sequence, set[int]] = {}  # of each running sequence
        # Those that are in their prompts, each with the tokens that it can no longer stop within.
        self._prefilling: dict[Sequence, int] = {}

    def expect(self, sequence: Sequence) -> None:
        hashes = self.prompt_hashes(sequence)[: sequence.num_skippable // self.block_size]
        self._waiting[sequence] = len(hashes)
        self._demand.update(hashes)

    def should_wait(self, sequence: Sequence) -> bool:
        depth = 0
        for leader, passed in self._prefilling.items():
            if most := min(self._waiting[sequence], leader.num_prompt_tokens // self.block_size):
                shared = shared_depth(sequence.block_hashes, leader.block_hashes, most)
                depth = max(depth, shared * (shared * self.block_size > passed))
        return depth > 0 and depth > len(self._find_prefix(sequence))

    def pin(self, sequence: Sequence) -> Callable[[], None]:
        blocks = self._usable(super()._find_prefix(sequence)[: sequence.pinned_blocks])
        self._hold(blocks)
        extras = self._hold_extras(blocks)

        def let_go() -> None:
            for extra in extras:
                self._let_go_of_run(extra.pages)
            self._let_go(blocks)

        return let_go

    def release(self, sequence: Sequence) -> None:
        self._stop_expecting(sequence)
        self._stops.pop(sequence, None)
        self._prefilling.pop(sequence, None)
        super().release(sequence)

    def pages_of(self, own: Prefix | Extra) -> list[int] | None:
        if isinstance(own, Prefix):
            return super().pages_of(own)
        return own.pages if self._extras.get(own.prefix) is own else None

    def times_taken(self, pages: Iterable[int]) -> int:
        """All pages that hold anything are the extras' kind."""
        return sum(map(self._extra_pages.times_taken.__getitem__, pages))

    def begin_load(self, sequence: Sequence, depth: int, extras: list[int]) -> Landing | None:
        chain = self.cached_chain(sequence)[:depth]
        hits = [prefix.block_ids[0] for prefix in chain]
        last = chain[max(depth - self.resume_blocks, 0) :]
        kept = [self._extras[prefix] for prefix in last if prefix in self._extras]
        revived = sum(not self._extra_pages.holders[extra.pages[0]] for extra in kept)
        if not self._has_room(self._blocks_needed(sequence, hits), revived + len(extras)):
            return None
        for extra in kept:
            self._extra_pages.hold(extra.pages[0])
        landing = self._set_aside(sequence, hits)
        landing.held_extras = kept
        landing.extras = {i: self._extra_pages.take(self.extra_pages) for i in extras}
        return landing

    def _land_extras(self, landing: Landing, arrived: list[int]) -> None:
        for i in arrived:
            if prefix := self._bare_prefix(landing.block_ids[i]):
                self._attach(prefix, landing.extras[i]).wanted = True
        for run in [*landing.extras.values(), *(extra.pages for extra in landing.held_extras)]:
            self._let_go_of_run(run)

    def _has_room(self, blocks: int, extras: int) -> bool:
        blocks, extras = (
            max(blocks, 0),
            max(extras, 0),
        )  # a draft may have left it more than it needs
        pages = extras * self.extra_pages + blocks * (self._pages is self._extra_pages)
        return blocks <= self._pages.num_free and pages <= self._extra_pages.num_free

    def _start(self, sequence: Sequence) -> None:
        self._stop_expecting(sequence)
        size = self.block_size
        reply = range(sequence.reply_start // size, (sequence.num_prompt_tokens - 1) // size + 1)
        self._stops[sequence] = {len(super()._find_prefix(sequence)), *reply}
        self._prefilling[sequence] = 0

    def _pass(self, sequence: Sequence) -> None:
        """Those that wait have no more to gain from its computed tokens than they have now."""
        if sequence.num_computed >= sequence.num_prompt_tokens:
            self._prefilling.pop(sequence, None)
        else:
            self._prefilling[sequence] = sequence.num_computed

    def _stops_within(self, sequence: Sequence, after: int, last: int) -> list[int]:
        """In order. It first adds those at which waiting prompts part from the sequence."""
        stops, hashes, demand = self._stops[sequence], sequence.block_hashes, self._demand
        depth, full = after, sequence.num_prompt_tokens // self.block_size
        while depth < min(last, full) and (count := demand[hashes[depth]]):
            depth = bisect_left(hashes, True, depth, full, key=lambda x: demand[x] < count)
            stops.add(depth)
        return sorted(stop for stop in stops if after < stop <= last)

    def _stop_expecting(self, sequence: Sequence) -> None:
        for name in sequence.block_hashes[: self._waiting.pop(sequence, 0)]:
            self._demand[name] -= 1
            if not self._demand[name]:
                del self._demand[name]

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        return self._usable(super()._find_prefix(sequence))

    def _usable(self, blocks: list[int]) -> list[int]:
        def has_extra(i: int) -> bool:
            return self._contents[blocks[i]] in self._extras

        return blocks[: resumable_depth(len(blocks), self.resume_blocks, has_extra)]

    def _extras_of(self, hit: "list[int] | array[int]") -> list[Extra]:
        """Those that it takes to go on from a hit."""
        prefixes = (self._contents[block] for block in hit[-self.resume_blocks :])
        return [self._extras[prefix] for prefix in prefixes if prefix]

    def _hold_extras(self, hit: "list[int] | array[int]") -> list[Extra]:
        for extra in (extras := self._extras_of(hit)):
            self._extra_pages.hold(extra.pages[0])
            extra.wanted = True
        return extras

    def _bare_prefix(self, block: int) -> Prefix | None:
        """What it holds, if others can find that and it has no extra yet."""
        prefix = self._contents[block]
        found = prefix and self._index.get(prefix.hash) is prefix
        return prefix if found and prefix not in self._extras else None

    def _attach(self, prefix: Prefix, pages: Iterable[int]) -> Extra:
        extra = Extra(list(pages), prefix)
        self._extras[prefix] = self._by_page[extra.pages[0]] = extra
        self.changes.add(extra_hash(prefix.hash))
        return extra

    def _want(self, sequence: Sequence, i: int) -> None:
        """The extra of its i-th block, whoever made it, counts as just used."""
        if (prefix := self._contents[sequence.block_ids[i]]) and (
            extra := self._extras.get(prefix)
        ):
            extra.wanted = True
            self._extra_pages.hold(extra.pages[0])
            self._let_go_of_run(extra.pages)

    def _let_go_of_run(self, run: "list[int] | array[int]") -> None:
        if (extra := self._by_page.get(run[0])) and extra.wanted:
            self._note_use(extra)
        if self._extra_pages.let_go(run[0]):
            if extra:
                self._extra_pages.cache(run[0], len(run), self._evict_extra, extra.wanted)
            else:
                self._extra_pages.free(run)

    def _evict_extra(self, first: int) -> None:
        extra = self._by_page.pop(first)
        del self._extras[extra.prefix]
        self._extra_pages.free(extra.pages)
        self.changes.remove(extra_hash(extra.prefix.hash))

    def _forget(self, prefix: Prefix) -> None:
        if extra := self._extras.get(prefix):  # whoever held it would hold the block too
            self._evict_extra(extra.pages[0])
        super()._forget(prefix)
