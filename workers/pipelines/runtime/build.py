"""Gets a pipeline's graphs and the C++ runtime into the cache, beside the work that goes on.

Each has a lock of its own. What another process is building is put off, so the workers of a node
share the work out, and build nothing twice. A lock ends with its process.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from filelock import FileLock, Timeout

from volery.kernels.cpu.build import BuildError, build_library, library_path
from volery.workers.host import usable_cores
from volery.workers.pipelines.runtime import native
from volery.workers.pipelines.runtime.cache import GraphCache
from volery.workers.pipelines.runtime.child import Child, JobFailed
from volery.workers.pipelines.runtime.export import compile_graph
from volery.workers.pipelines.runtime.program import Graph

logger = logging.getLogger(__name__)

TIME_LIMIT_S = 600.0  # for one graph; the slowest takes about a tenth of it
PATIENCE_S = 120.0  # with another process's locks, while someone waits for the build
CHILD_BYTES = 1_500_000_000  # of a GPU, for a child's CUDA context and its kernels' trials

_MOST_CHILDREN = 6
_RETRY_S = 0.5
_background_turn = threading.Lock()  # a worker's pipelines are built one after another


class _Target(NamedTuple):
    name: str
    is_built: Callable[[], object]
    job: Callable[[], object]  # for a child


class Build:
    def __init__(
        self, pipeline: str, graphs: Iterable[Graph], device: torch.device, background: bool
    ) -> None:
        """It looks in the cache, which may be read-only if it has everything.

        In the `background` it takes one graph at a time, and only CPU time that is to spare.
        """
        self.cache = cache = GraphCache(device)
        self._pipeline, self._background = pipeline, background
        self._began = self._progress_at = time.monotonic()
        runtime = _Target(
            "runtime", library_path(native.SOURCE).exists, partial(build_library, native.SOURCE)
        )
        targets = [
            _Target(x.name, partial(cache.find, x), partial(compile_graph, x, device, cache.folder))
            for x in graphs
        ]
        self.total = len(targets) + 1
        self._runtime = deque(x for x in [runtime] if not x.is_built())
        self._graphs = deque(x for x in targets if not x.is_built())
        self._missing = {x.name for x in (*self._runtime, *self._graphs)}
        self.rebuilt = False  # whether this process has compiled anything
        self.error: BuildError | None = None
        self._children: list[Child] = []
        self._thread = threading.Thread(target=self._run, name="build", daemon=True)

    @property
    def built(self) -> int:
        return self.total - len(self._missing)

    @property
    def ended(self) -> bool:
        return bool(self.error) or not self._missing

    def start(self) -> None:
        if self._missing:
            logger.info("compiling %d part(s) of pipeline %s", len(self._missing), self._pipeline)
            self._thread.start()

    def wait(self) -> None:
        try:
            if self._thread.is_alive():
                self._thread.join()
        except BaseException:  # Ctrl-C does not reach the children's process groups
            self.cancel()
            raise

    def cancel(self) -> None:
        self._fail("the build was called off")

    def _run(self) -> None:
        count = 1 if self._background else min(usable_cores(), _MOST_CHILDREN)
        queues = [self._runtime, *[self._graphs] * count]
        threads = [threading.Thread(target=self._work, args=(x,), daemon=True) for x in queues]
        with _background_turn if self._background else nullcontext():
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _work(self, waiting: deque[_Target]) -> None:
        with ExitStack() as stack:
            child = None
            while not self.error:
                try:
                    target = waiting.popleft()
                except IndexError:
                    return
                try:
                    self.cache.folder.mkdir(parents=True, exist_ok=True)
                    with self._lock(target):
                        if not target.is_built():
                            child = child or stack.enter_context(closing(self._new_child()))
                            log = self.cache.folder / f"{target.name}.log"
                            child.run(target.job, TIME_LIMIT_S, log)
                            self.rebuilt = True
                except Timeout:
                    waiting.append(target)
                    time.sleep(_RETRY_S / max(len(waiting), 1))
                except JobFailed as error:
                    self._fail(f"{target.name} {error}")
                except Exception as error:  # or the build would hang
                    self._fail(f"{target.name} cannot be built in {self.cache.folder}: {error}")
                else:
                    self._progress_at = time.monotonic()
                    self._missing.discard(target.name)
                    logger.info(
                        "  %s: %d of %d after %.0f s (%s)",
                        *(self._pipeline, self.built, self.total),
                        *(self._progress_at - self._began, target.name),
                    )

    def _lock(self, target: _Target) -> AbstractContextManager[object]:
        """Its holder may be a background build that gets no time on a busy machine."""
        if not self._background and time.monotonic() > self._progress_at + PATIENCE_S:
            return nullcontext()
        return FileLock(self.cache.folder / f"{target.name}.lock", timeout=0)

    def _new_child(self) -> Child:
        self._children.append(child := Child(idle=self._background))
        if self.error:
            child.stop()
        return child

    def _fail(self, problem: str) -> None:
        self.error = self.error or BuildError(problem)
        for child in self._children:
            child.stop()
