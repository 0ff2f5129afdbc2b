"""Sends workloads to a cluster over gRPC, and times them as a client sees them."""

import asyncio
import random
import re
import time
from typing import Any

from volery.bench.harness.on_pipelines import inputs_of, pipeline_file, tokens_of
from volery.bench.workloads.synthetic import Generation, Ranking, Workload
from volery.client import AsyncClient


async def run(client: AsyncClient, work: Workload) -> list[list[int]]:
    """The cluster must have the `pipeline_file` of a ranking or a beam search."""
    if not isinstance(work, Generation):
        return tokens_of(await client.run(pipeline_file(work)["name"], **inputs_of(work)), work)
    calls = (
        client.generate(prompt, max_tokens=length, temperature=0, ignore_eos=True)
        for prompt, length in zip(work.prompts, work.output_lengths, strict=True)
    )
    return [reply.token_ids for reply in await asyncio.gather(*calls)]


def as_text(work: Ranking, tokenizer: Any) -> dict[str, Any]:
    """Inputs of the same lengths, made of words that are one token each."""
    decoded = tokenizer.batch_decode([[i] for i in range(min(len(tokenizer), 8000))])
    words = [word for word in decoded if re.fullmatch(" [a-z]+", word)]
    words = [w for w in words if len(tokenizer.encode(w + w, add_special_tokens=False)) == 2]
    draws = random.Random(0)
    query, *documents = (
        "".join(draws.choices(words or ["a"], k=len(ids)))
        for ids in (work.prefix, *work.candidates)
    )
    return {"query": query, "documents": documents}


class ClusterLoad:
    """A rates.Trial. It keeps one connection, so that no trial pays for opening it."""

    def __init__(self, address: str, pipeline: str, inputs: dict[str, Any]) -> None:
        self._events = asyncio.Runner()
        self._client, self._pipeline, self._inputs = AsyncClient(address), pipeline, inputs

    def __call__(self, arrivals: list[float]) -> list[float]:
        async def send_all() -> list[float]:
            start = time.perf_counter()
            return await asyncio.gather(*(self._send(start + at) for at in arrivals))

        return self._events.run(send_all())

    def close(self) -> None:
        self._events.run(self._client.close())
        self._events.close()

    async def _send(self, due: float) -> float:
        await asyncio.sleep(due - time.perf_counter())
        await self._client.run(self._pipeline, **self._inputs)
        return time.perf_counter() - due
