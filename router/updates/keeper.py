"""Keeps every worker's pipelines and catalogues as the ledger has them.

A change is first staged on all workers, which judge it. Then it is stored, and only then swapped in
and acknowledged. Whoever dies on the way, the ledger has all of it or none, and each worker is
brought to that. One that cannot be is *unfit* for that pipeline, and gets none of its requests.
"""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import starmap
from typing import TypeVar
from weakref import WeakKeyDictionary

from volery.common.pipelines.files import spec_of
from volery.protos.api.errors import GenerationFailed, InvalidRequest, SetupError, Unavailable
from volery.protos.pipeline.messages import PipelineState
from volery.protos.pipeline.spec import PipelineSpec
from volery.router.fleet.fleet import Fleet
from volery.router.fleet.link import WorkerLink, WorkerLost
from volery.router.updates.patches import Target, Unstored
from volery.router.updates.store import NOTHING, Store, Stored

logger = logging.getLogger(__name__)

REFRESH_S = 2.0  # how soon another router's change shows
RETRY_S = 60.0  # of what a worker has refused, unless that changes
_PATIENCE_S = 10.0  # with the ledger, before a worker joins regardless

T = TypeVar("T")


class Keeper:
    def __init__(self, fleet: Fleet, store: Store, specs: Sequence[PipelineSpec]) -> None:
        """`specs` are those of the settings."""
        self.own_specs = {spec.name: spec for spec in specs}
        self.specs = dict(self.own_specs)  # with those that are deployed
        self._fleet, self._store = fleet, store
        self._stored: dict[str, Stored] | None = None  # until the ledger has been read
        self._thread, self._lock = ThreadPoolExecutor(1, "pipeline store"), asyncio.Lock()
        self._reading: asyncio.Future[dict[str, Stored]] | None = None
        self._refused: WeakKeyDictionary[WorkerLink, dict[str, tuple[Stored, float]]]
        self._refused = WeakKeyDictionary()

    async def run(self) -> None:
        """Runs until it is cancelled."""
        try:
            while True:
                await self.follow_ledger()
                await asyncio.sleep(REFRESH_S)
        finally:
            self._thread.submit(self._store.database.close)
            self._thread.shutdown(wait=False)

    async def follow_ledger(self) -> None:
        async with self._lock:
            held = {link: dict(link.about.pipelines) for link in self._fleet.links}
            with contextlib.suppress(Unavailable):
                await self._refresh()
                await asyncio.gather(*starmap(self._catch_up, held.items()))
        await self._fleet.note_change()

    async def admit(self, link: WorkerLink) -> None:
        """The link must have joined the fleet as soon as this returns."""
        link.view.unfit.update(
            dict.fromkeys(link.about.pipelines, "it is being brought up to date")
        )
        async with self._lock:
            held = dict(link.about.pipelines)
            with contextlib.suppress(Unavailable):
                await self._refresh()
            await self._catch_up(link, held)
            await self._follow_files(link)

    async def change(
        self, name: str, edit: Callable[[Stored], Stored], unstored: Unstored
    ) -> PipelineState | None:
        """Returns once every worker has swapped. If one refuses, nothing is changed.

        It goes on to its end if the caller hangs up.
        """
        await self._fleet.awake()
        return await asyncio.shield(self._change(name, edit, unstored))

    async def _change(
        self, name: str, edit: Callable[[Stored], Stored], unstored: Unstored
    ) -> PipelineState | None:
        async with self._lock:
            stored = await self._refresh()
            target = self._target(name, edit(before := stored.get(name, NOTHING)), unstored)
            links = list(self._fleet.links)
            try:
                staged = await self._stage_on_all(before, target, links)
                for blob, content in unstored.blobs.items():
                    await self._run(partial(self._store.write_blob, blob, content))
                await self._run(
                    partial(self._store.write, name, before, target.stored, unstored.items)
                )
            except Exception:
                await asyncio.gather(*(x.update("discard") for x in links), return_exceptions=True)
                raise
            await asyncio.gather(*(self._commit(link, target) for link in staged))
            self._adopt(stored | {name: target.stored})
            await self._fleet.note_change()
            return next(
                (x.about.pipelines.get(name) for x in staged if name not in x.view.unfit), None
            )

    async def _stage_on_all(
        self, before: Stored, target: Target, links: list[WorkerLink]
    ) -> list[WorkerLink]:
        """Those that have it staged. The others are lost, or do not have the pipeline.

        An unfit worker is spared the catalogues that stay the same, so that each can be mended.
        """
        same = [x for x, y in before.catalogues.items() if y == target.stored.catalogue(x)]
        patches = {}
        for link in links:
            spared = same if target.name in link.view.unfit else ()
            if patch := target.patch_for(link.about.pipelines.get(target.name), spared=spared):
                patches[link] = patch
        stages = (target.stage(link, patch) for link, patch in patches.items())
        errors = await asyncio.gather(*stages, return_exceptions=True)
        if refusal := next((x for x in errors if x and not isinstance(x, WorkerLost)), None):
            raise refusal
        staged = [link for link, error in zip(patches, errors, strict=True) if not error]
        if not staged and target.stored != NOTHING:
            raise Unavailable("no worker is ready")
        return staged

    async def _commit(self, link: WorkerLink, target: Target) -> None:
        try:
            await link.commit()
        except (Unavailable, GenerationFailed) as error:
            link.view.unfit[target.name] = str(error)
        _clear_if_reached(link, target)

    async def _catch_up(self, link: WorkerLink, held: Mapping[str, PipelineState]) -> None:
        """`held` is from before the ledger was read. What the worker has got since may be another
        router's later change, which must not be undone."""
        unfit, refused = link.view.unfit, self._refused.setdefault(link, {})
        if self._stored is None:
            unfit.update(dict.fromkeys(link.about.pipelines, "the ledger cannot be read"))
            return
        for name in sorted({*self._stored, *link.about.pipelines, *unfit}):
            target = self._target(name, self._stored.get(name, NOTHING))
            last, at = refused.get(name, (None, -math.inf))
            if last == target.stored and time.monotonic() < at + RETRY_S:
                continue
            try:
                if target.patch_for(held.get(name)) == target.patch_for(
                    link.about.pipelines.get(name)
                ):
                    await self._bring(link, target)
            except (InvalidRequest, GenerationFailed) as error:
                unfit[name] = getattr(error, "problem", str(error))
                refused[name] = target.stored, time.monotonic()
                logger.error("worker %s cannot serve pipeline %s: %s", link.id, name, unfit[name])
            except Unavailable as error:
                unfit[name] = str(error)
                _clear_if_reached(link, target)
            else:
                unfit.pop(name, None)

    async def _follow_files(self, newest: WorkerLink) -> None:
        """Where workers have read different versions of a catalogue's file, they read it again.

        The one that has just come goes first, for it may have read the file the longest ago.
        """
        others = [x for x in self._fleet.links if x is not newest]
        for name in newest.about.pipelines.keys() - newest.view.unfit:
            target = self._target(name, (self._stored or {}).get(name, NOTHING))
            await self._reread(newest, target, unlike=others)
            for link in others:
                await self._reread(link, target, unlike=[newest])

    async def _reread(self, link: WorkerLink, target: Target, unlike: list[WorkerLink]) -> None:
        """The files that it has in another version than any of those workers."""
        if stale := {x for other in unlike for x in _differing_files(target.name, link, other)}:
            try:
                await self._bring(link, target, stale)
            except (InvalidRequest, GenerationFailed, Unavailable) as error:
                logger.warning("worker %s keeps its older %s: %s", link.id, stale, error)

    async def _bring(self, link: WorkerLink, target: Target, reread: Collection[str] = ()) -> None:
        if patch := target.patch_for(link.about.pipelines.get(target.name), reread):
            await target.stage(link, patch)
            await link.commit()

    async def _refresh(self) -> dict[str, Stored]:
        """A ledger that hangs is waited for once."""
        if self._reading and not self._reading.done():
            raise Unavailable("the ledger does not answer")
        self._reading = asyncio.get_running_loop().run_in_executor(self._thread, self._store.read)
        self._reading.add_done_callback(lambda done: done.cancelled() or done.exception())
        if not (await asyncio.wait([self._reading], timeout=_PATIENCE_S))[0]:
            raise Unavailable("the ledger does not answer")
        self._adopt(stored := self._reading.result())
        return stored

    def _adopt(self, stored: dict[str, Stored]) -> None:
        known, specs = self._stored or {}, dict(self.own_specs)
        for name, own in stored.items():
            if name in self.specs and own.stamp == known.get(name, NOTHING).stamp:
                specs[name] = self.specs[name]
            elif own.definition:
                with contextlib.suppress(SetupError):  # the workers report it
                    specs[name] = spec_of(own.definition)
            if self._stored is None and name in self.own_specs:
                _warn_of_hidden_files(name, own)
        self._stored, self.specs = stored, specs

    def _target(self, name: str, stored: Stored, unstored: Unstored | None = None) -> Target:
        return Target(name, stored, self._store, self._run, unstored)

    async def _run(self, blocking: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, blocking)


def _clear_if_reached(link: WorkerLink, target: Target) -> None:
    """It may be another router that has brought the worker there."""
    if not (link.broken or target.patch_for(link.about.pipelines.get(target.name))):
        link.view.unfit.pop(target.name, None)


def _differing_files(pipeline: str, *links: WorkerLink) -> list[str]:
    """The catalogues that two workers have from different versions of the pipeline's own file."""
    one, other = (x.about.pipelines.get(pipeline) for x in links)
    if not (one and other):
        return []
    shared = one.catalogues.keys() & other.catalogues.keys()
    files = {x: {one.catalogues[x].own_file, other.catalogues[x].own_file} for x in shared}
    return [name for name, own in files.items() if len(own - {""}) > 1]


def _warn_of_hidden_files(pipeline: str, stored: Stored) -> None:
    if stored.definition:
        logger.warning(
            "pipeline %s is the one that was deployed, not that of the settings; "
            "`volery deploy --remove %s` returns to that",
            *(pipeline, pipeline),
        )
    for name in (name for name, x in stored.catalogues.items() if x.file_name):
        logger.warning(
            "catalogue %s of %s is its stored replacement, not its file; "
            "`volery catalogue %s --reset` returns to that",
            *(name, pipeline, pipeline),
        )
