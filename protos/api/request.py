"""A generation, as a router sends it and an engine takes it."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

from volery.protos.api.errors import InvalidRequest
from volery.protos.api.sampling import SamplingParams

MAX_ADAPTERS = 10_000  # that a cluster has names for
BACKGROUND_BID = -1  # internal: in a Precedence, it stands below every real bid
OVERTAKING_RATIO = 4  # internal: a prompt may pass one that has so many times as much to compute

Reasoning = Literal["none", "allowed", "begun"]  # "begun" if the prompt has opened the block


class ReplyForm(NamedTuple):
    reasoning: Reasoning = "none"
    tools: Sequence[tuple[str, str]] = ()  # names and JSON schemas that calls are held to, if any
    tool_format: str = "hermes"  # the formats are named in common/text/formats
    must_call: bool = False
    many_calls: bool = True
    prefill: str = ""  # the answer so far, which the prompt ends with; it has no reasoning in it
    reasoning_format: str = "think"


class Adapter(NamedTuple):
    """A LoRA adapter. Make one with `Engine.load_adapter`; its fields are internal."""

    source: str  # a folder, or a hub name with its commit
    digest: str  # of its contents


def check_adapter_name(field: str, name: str) -> None:
    """Internal."""
    if not re.fullmatch(r"\w[\w.:/@+-]{0,254}", name):
        rule = "1 to 255 letters, digits and _ . : / @ + -, and begin with a letter or digit"
        raise InvalidRequest(field, f"must be {rule}")


class Precedence(NamedTuple):
    """Internal: how a request stands at a worker that several routers feed."""

    router: str = ""
    bid: int = 0  # the highest of those that it holds up in its round, its own among them
    round: int = 0

    @property
    def background(self) -> bool:
        return self.bid == BACKGROUND_BID


class KvPeer(NamedTuple):
    """Internal: where a worker lets others read its KV tiers."""

    host: str
    port: int
    secret: str
    blocks: int = 0  # in a request: how much of the prompt it is known to have


class Request(NamedTuple):
    id: str
    prompt_ids: Sequence[int]
    params: SamplingParams
    namespace: bytes = b""  # see block_hash.cache_namespace
    ordered: bool = False  # internal: it starts after all that came before it, and before the rest
    pinned_blocks: int = 0  # internal: so many of its cached blocks are kept while it waits
    form: ReplyForm | None = None  # internal: set for a chat
    # Internal: each choice's tokens from a worker that was lost, or None if it has ended.
    resumed: Sequence[Sequence[int] | None] = ()
    # Internal: whose share of the batch it counts in. With neither, it has a share of its own.
    tenant: str = ""
    batch: str = ""
    precedence: Precedence = Precedence()  # internal
    adapter: Adapter | None = None
    peer: KvPeer | None = None  # internal

    def unfinished(self) -> dict[int, Sequence[int]]:
        """Internal: the choices to run, each with the tokens that it has."""
        done = self.resumed or [()] * self.params.n
        return {index: tokens for index, tokens in enumerate(done) if tokens is not None}
