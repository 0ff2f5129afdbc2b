"""Compiled grammars in the worker, and the limits on what they cost there.

A trial walks one path through a grammar, and a model may take any. llguidance limits the work for
one mask, but builds its automaton as it goes, and keeps it for all copies of a matcher. So masks
are metered, and a grammar that takes too much time or memory is dropped, which fails its requests.
"""

import functools
import os
import threading
import time
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import psutil

from volery.workers.engine.grammar.forced import forced_tokens

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")

MAX_GRAMMAR_BYTES = 512 << 20  # for all of an engine's; past it, the largest is dropped
MAX_MASK_S = 0.02  # of CPU time, on average; most take 0.1 ms
_MASK_GRACE_S = 1.0  # by how much a grammar's masks may exceed that

_CACHED = 128
_GROWN_BYTES = 32 << 20  # after so much growth, new requests get a fresh copy
_WEIGH_EVERY_S = 0.005
_MOST_BYTES_PER_S = 2 << 30  # faster growth than this is some other thread's

_process = functools.cache(psutil.Process)


class Grammar:
    """A compiled grammar, with the state of each choice that follows it."""

    def __init__(self, start: "LLMatcher", size: int, first_mask: bytes | None, pool: "Pool"):
        self.first_mask = first_mask
        self.size = self._first_size = size
        self.error = ""
        self.mask_bytes = len(start.compute_bitmask())
        self.states: weakref.WeakKeyDictionary[Matcher, LLMatcher] = weakref.WeakKeyDictionary()
        self._start: LLMatcher | None = start
        self._pool = pool
        self._overtime_s = 0.0
        self._failed = False

    def __del__(self) -> None:
        self.drop("")

    @property
    def reusable(self) -> bool:
        return not (self.error or self._failed or self._grown)

    @property
    def _grown(self) -> bool:
        return self.size > self._first_size + _GROWN_BYTES

    def state(self, matcher: "Matcher") -> "LLMatcher | None":
        """Made on first use, so that a choice which waits takes no memory."""
        if (state := self.states.get(matcher)) is None and (start := self._start):
            state = self.states[matcher] = start.deep_copy()
        return state

    def note_failure(self) -> None:
        """Past some of llguidance's limits, the automaton fails for all who use it, for good."""
        self._failed = True

    def charge_time(self, seconds: float) -> None:
        self._overtime_s = max(self._overtime_s + seconds - MAX_MASK_S, 0)
        if self._overtime_s > _MASK_GRACE_S:
            self.drop(f"it takes over {MAX_MASK_S * 1000:g} ms a token")

    def charge_memory(self, size: int) -> None:
        if not self.error:
            self.size += size
            self._pool.make_room()

    def drop(self, reason: str) -> None:
        self.error, self._start = reason, None
        self.states = weakref.WeakKeyDictionary()
        if self._grown:  # or the next grammar would grow into these pages unseen
            psutil.heap_trim()
        self.size = 0


class Pool:
    """An engine's grammars: those in use, and the latest, by key. For any thread."""

    def __init__(self) -> None:
        self._all: weakref.WeakSet[Grammar] = weakref.WeakSet()
        self._cached: OrderedDict[bytes, Grammar] = OrderedDict()
        self._lock = threading.Lock()

    def find(self, key: bytes) -> Grammar | None:
        with self._lock:
            if (grammar := self._cached.pop(key, None)) and grammar.reusable:
                self._cached[key] = grammar
                return grammar
        return None

    def add(self, key: bytes, grammar: Grammar) -> None:
        with self._lock:
            self._all.add(grammar)
            self._cached[key] = grammar
            if len(self._cached) > _CACHED:
                self._cached.popitem(last=False)
        self.make_room()

    def make_room(self) -> None:
        with self._lock:
            while sum(grammar.size for grammar in self._all) > MAX_GRAMMAR_BYTES:
                if self._cached:  # which frees it unless it is in use
                    del self._cached[max(self._cached, key=lambda key: self._cached[key].size)]
                else:
                    limit = f"{MAX_GRAMMAR_BYTES >> 20} MiB"
                    largest = max(self._all, key=lambda grammar: grammar.size)
                    largest.drop(f"a worker's grammars may take {limit}, and it took the most")


class Matcher:
    """One choice's place in a grammar. It has the names of llguidance's own matcher."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar = grammar
        self._at_start = True

    def deep_copy(self) -> "Matcher":
        """Only one that is at the start can be copied."""
        assert self._at_start
        return Matcher(self.grammar)

    def consume_token(self, token_id: int) -> None:
        self._at_start = False
        if state := self.grammar.states.get(self) or _metered([self], Matcher._state)[0]:
            state.consume_token(token_id)

    def is_error(self) -> bool:
        return bool(self.get_error())

    def get_error(self) -> str:
        state = self.grammar.states.get(self)
        if state and state.is_error():
            self.grammar.note_failure()
            return state.get_error()
        return self.grammar.error

    def _state(self) -> "LLMatcher | None":
        return self.grammar.state(self)

    def _mask(self) -> bytes:
        if not (state := self._state()):  # any token will do, as the choice fails before its use
            return b"\xff" * self.grammar.mask_bytes
        return (self._at_start and self.grammar.first_mask) or state.compute_bitmask()

    def _forced(self, pieces: Sequence[bytes], most: int) -> list[int]:
        state = self._state()
        return forced_tokens(state, pieces, most) if state and not state.is_error() else []


def compute_forced(
    matchers: Sequence[Matcher], pieces: Sequence[bytes], most: int
) -> list[list[int]]:
    """For each, the tokens of the text that must come next."""
    return _metered(matchers, lambda x: x._forced(pieces, most)) if matchers else []


def compute_masks(matchers: Sequence[Matcher]) -> list[bytes]:
    """For each, a bit for each token: whether it may come next."""
    return _metered(matchers, Matcher._mask)


def _metered(matchers: Sequence[Matcher], work: Callable[[Matcher], T]) -> list[T]:
    """Reading the process's size takes as long as a quick mask. So it is read now and then, and
    the grammars share the growth as they shared the time."""
    process, results = _process(os.getpid()), []
    size, spent = process.memory_info().rss, defaultdict[Grammar, float](float)
    last_weighed = now = time.thread_time()
    for matcher in matchers:
        results.append(work(matcher))
        before, now = now, time.thread_time()
        matcher.grammar.charge_time(now - before)
        spent[matcher.grammar] += now - before
        if now > last_weighed and (now > last_weighed + _WEIGH_EVERY_S or matcher is matchers[-1]):
            growth = process.memory_info().rss - size
            rate = min(growth / (now - last_weighed), _MOST_BYTES_PER_S)
            for grammar, seconds in spent.items() if rate > 0 else ():
                grammar.charge_memory(int(rate * seconds))
            size += growth
            spent.clear()
            last_weighed = now = time.thread_time()
    return results
