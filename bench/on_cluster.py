"""Sends the `service` workload to a cluster as text, and times it as a client sees it."""

import asyncio
import random
import re
import time
from typing import Any

from volery.bench.workloads import Ranking
from volery.client import AsyncClient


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
