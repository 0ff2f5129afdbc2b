"""Seeded workloads of random token ids. All ignore end-of-text and arrive at once."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from volery.protos.api.sampling import SamplingParams

GREEDY = SamplingParams(temperature=0, ignore_eos=True)
SAMPLED = SamplingParams(temperature=0.7, top_p=0.9, repetition_penalty=1.1, ignore_eos=True)
LABELS = range(8)  # the tokens that a ranking scores; its result is the best one


@dataclass(frozen=True)
class Generation:
    prompts: list[list[int]]
    output_lengths: list[int]
    shared_tokens: int = 0  # the length of the prefix that each group of prompts shares

    def groups(self) -> dict[tuple[int, ...], list[int]]:
        """Each shared prefix, with the numbers of its prompts."""
        groups: dict[tuple[int, ...], list[int]] = {}
        for i, prompt in enumerate(self.prompts):
            groups.setdefault(tuple(prompt[: self.shared_tokens]), []).append(i)
        return groups


@dataclass(frozen=True)
class Ranking:
    """One score for each candidate, read at its last position."""

    prefix: list[int]
    candidates: list[list[int]]


@dataclass(frozen=True)
class BeamSearch:
    prompt: list[int]
    width: int
    steps: int


@dataclass(frozen=True)
class CatalogueSearch(BeamSearch):
    semantic_ids: list[tuple[int, ...]]


Workload = Generation | Ranking | BeamSearch


class Draws:
    """Sizes come from one fixed seed and tokens from another, so that each round of a benchmark
    does the same amount of work. Equal seeds give equal prefixes, which a cache would find."""

    def __init__(self, vocab_size: int, seed: int | str, scale: float = 1) -> None:
        self._sizes = random.Random(0)
        self._tokens = random.Random(seed)
        self._vocab_size = vocab_size
        self._scale = scale

    def size(self, low: int, high: int | None = None) -> int:
        return max(2, round(self._scale * self._sizes.randint(low, high or low)))

    def log_size(self, low: int, high: int) -> int:
        return self.size(round(math.exp(self._sizes.uniform(math.log(low), math.log(high)))))

    def semantic_ids(self, items: int, codes: int, levels: int) -> list[tuple[int, ...]]:
        """Each level has codes of its own. They are the same in every round."""
        size = self.size(codes)
        return [
            tuple(level * size + self._sizes.randrange(size) for level in range(levels))
            for _ in range(self.size(items))
        ]

    def ids(self, low: int, high: int | None = None) -> list[int]:
        return [self._tokens.randrange(self._vocab_size) for _ in range(self.size(low, high))]


def chat(d: Draws) -> Generation:
    """32 requests, 32-128 tokens in, 16-96 out"""
    return Generation([d.ids(32, 128) for _ in range(32)], [d.size(16, 96) for _ in range(32)])


def shared(d: Draws) -> Generation:
    """4 interleaved groups of 8; 1,024 shared + 16 own tokens in, 32 out"""
    return grouped(d, Groups(4, 8, 1024, 16, 32, None))


def rank(d: Draws) -> Ranking:
    """192 shared tokens + 32 candidates of 24, one score each"""
    return Ranking(d.ids(192), [d.ids(24) for _ in range(32)])


def beam(d: Draws) -> BeamSearch:
    """128 tokens in, width 16, 4 steps"""
    return BeamSearch(d.ids(128), d.size(16), d.size(4))


def search_50(d: Draws) -> CatalogueSearch:
    """300 tokens in, width 50, among 100,000 items of 3 tokens"""
    return CatalogueSearch(d.ids(300), d.size(50), 3, d.semantic_ids(100_000, 1024, 3))


def search_256(d: Draws) -> CatalogueSearch:
    """1,000 tokens in, width 256, among 100,000 items of 3 tokens"""
    return CatalogueSearch(d.ids(1000), d.size(256), 3, d.semantic_ids(100_000, 1024, 3))


def service(d: Draws) -> Ranking:
    """300 shared tokens + 15 candidates of 100, one score each"""
    return Ranking(d.ids(300), [d.ids(100) for _ in range(d.size(15))])


def single(d: Draws) -> Generation:
    """1 request, 32 tokens in, 64 out"""
    return Generation([d.ids(32)], [d.size(64)])


def batching(d: Draws) -> Generation:
    """8 slots; 64 requests, 16 tokens in, 10-1,000 out (log-uniform)"""
    return Generation([d.ids(16) for _ in range(64)], [d.log_size(10, 1000) for _ in range(64)])


def throughput(d: Draws) -> Generation:
    """256 requests, 100-1,024 tokens in and out: the shape of nano-vllm's benchmark"""
    prompts = [d.ids(100, 1024) for _ in range(256)]
    return Generation(prompts, [d.size(100, 1024) for _ in prompts])


class Groups(NamedTuple):
    """Interleaved groups of requests that share a prefix. Lengths and the pool are in tokens."""

    groups: int
    members: int
    shared: int
    own: int
    out: int
    pool: int | None  # None is all that the device has room for

    def __str__(self) -> str:
        return (
            f"{self.groups} groups of {self.members}, {self.shared:,} shared + {self.own} own "
            f"tokens, {self.out} out, "
            + (f"a pool of {self.pool:,}" if self.pool else "a full pool")
        )


def grouped(d: Draws, shape: Groups) -> Generation:
    prefixes = [d.ids(shape.shared) for _ in range(shape.groups)]
    prompts = [prefix + d.ids(shape.own) for _ in range(shape.members) for prefix in prefixes]
    return Generation(prompts, [d.size(shape.out)] * len(prompts), len(prefixes[0]))


FEATHER = {
    "tight": Groups(8, 16, 512, 16, 16, 2048),
    "roomy": Groups(8, 16, 512, 16, 16, 8192),
    "unshared": Groups(16, 1, 512, 16, 32, 8960),
    "long": Groups(4, 8, 2048, 16, 32, 9728),
    "paper-5": Groups(5, 100, 5000, 20, 200, None),  # these two are sized for a GPU
    "paper-100": Groups(100, 5, 5000, 20, 200, None),
}

BATCHING_SLOTS = 8
WORKLOADS: dict[str, Callable[[Draws], Workload]] = {
    make.__name__: make for make in (chat, shared, rank, beam, single, batching)
}
