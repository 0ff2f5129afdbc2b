"""A generation, as a router sends it and an engine takes it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from volery.protos.api.sampling import SamplingParams

Reasoning = Literal["none", "allowed", "begun"]  # "begun" if the prompt has opened the block


class ReplyForm(NamedTuple):
    reasoning: Reasoning = "none"
    tools: Sequence[tuple[str, str]] = ()  # names and JSON schemas that calls are held to, if any
    tool_format: str = "hermes"  # the formats are named in common/text/formats
    must_call: bool = False
    many_calls: bool = True
    prefill: str = ""  # the answer so far, which the prompt ends with; it has no reasoning in it
    reasoning_format: str = "think"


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

    def unfinished(self) -> dict[int, Sequence[int]]:
        """Internal: the choices to run, each with the tokens that it has."""
        done = self.resumed or [()] * self.params.n
        return {index: tokens for index, tokens in enumerate(done) if tokens is not None}
