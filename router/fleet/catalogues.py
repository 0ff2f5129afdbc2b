"""Keeps every worker on the same version of each catalogue.

The router and each worker hold the current file, so it outlives the loss of any of them. When a
link opens, the version with the later stamp wins, and a tie goes to the one already in use. The
worker gets no requests until that is settled.
"""

import asyncio
import time
from typing import NamedTuple

from volery.protos.api.errors import GenerationFailed, InvalidRequest, Unavailable
from volery.protos.pipeline.messages import CatalogueFile, CatalogueState
from volery.router.fleet.link import WorkerLink

Key = tuple[str, str]  # pipeline, catalogue


class _Current(NamedTuple):
    file: CatalogueFile
    state: CatalogueState


class CatalogueKeeper:
    def __init__(self, links: list[WorkerLink]) -> None:
        """`links` is the fleet's own list. A link must join it as soon as `admit` returns."""
        self._links = links
        self._current: dict[Key, _Current] = {}
        self._lock = asyncio.Lock()

    async def admit(self, link: WorkerLink) -> None:
        """Raises ConnectionError if the worker cannot be brought up to date."""
        async with self._lock:
            for pipeline, replica in link.about.pipelines.items():
                for name, theirs in list(replica.catalogues.items()):
                    try:
                        await self._settle(link, (pipeline, name), theirs)
                    except (InvalidRequest, GenerationFailed, Unavailable) as error:
                        raise ConnectionError(f"catalogue {name} of {pipeline}: {error}") from error

    async def replace(self, key: Key, name: str, content: bytearray) -> CatalogueState:
        """Returns once every worker has swapped. Raises InvalidRequest, with nothing changed.

        It goes on to its end if the caller hangs up.
        """
        return await asyncio.shield(self._replace(key, name, content))

    async def _replace(self, key: Key, name: str, content: bytearray) -> CatalogueState:
        async with self._lock:
            latest = self._current[key].file.stamp if key in self._current else 0
            return await self._spread(
                key, CatalogueFile(name, content, max(time.time_ns(), latest + 1))
            )

    async def _settle(self, link: WorkerLink, key: Key, theirs: CatalogueState) -> None:
        ours = self._current.get(key)
        if ours and ours.state.stamp >= theirs.stamp:
            if ours.state.version != theirs.version:
                await link.put_catalogue(*key, ours.file)
            return
        file, state = await link.get_catalogue(*key)
        if ours and self._links:
            await self._spread(key, file)
        self._current[key] = _Current(file, state)

    async def _spread(self, key: Key, file: CatalogueFile) -> CatalogueState:
        """Workers judge a file alike. One that fails anyway is cut off until it catches up."""
        links = [link for link in self._links if key[0] in link.about.pipelines]
        puts = (link.put_catalogue(*key, file) for link in links)
        results = await asyncio.gather(*puts, return_exceptions=True)
        state = next((x for x in results if isinstance(x, CatalogueState)), None)
        if state is None:
            errors = [x for x in results if isinstance(x, BaseException)]
            refusals = [x for x in errors if isinstance(x, InvalidRequest)]
            raise (refusals or errors or [Unavailable("no worker is ready")])[0]
        self._current[key] = _Current(file, state)
        for link, result in zip(links, results, strict=True):
            if isinstance(result, BaseException):
                link.close()
        return state
