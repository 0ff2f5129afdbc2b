"""Runs an engine on its own thread, so that the event loop stays free for the network."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue

from volery.protos.errors import InvalidRequest
from volery.protos.frames import Step, Work
from volery.protos.outputs import Output
from volery.workers.engine.engine import Engine

logger = logging.getLogger(__name__)


class EngineLoop:
    """Steps while there is work, and takes in new work between steps.

    The engine is also loaded on the thread: OpenMP keeps a team for each thread that uses it, and
    stops spin-waiting once the teams outnumber the cores.
    """

    def __init__(self, load: Callable[[], Engine], report: Callable[[Step], object]) -> None:
        """`report` is called on the engine's thread, after each step or change of load."""
        self.loaded: Future[Engine] = Future()
        self.ended: Future[None] = Future()  # also if it crashed
        self._inbox: SimpleQueue[Work | None] = SimpleQueue()
        self._report = report
        threading.Thread(target=self._run, args=(load,), name="engine", daemon=True).start()

    def submit(self, work: Work) -> None:
        self._inbox.put(work)

    def stop(self) -> None:
        self._inbox.put(None)

    def _run(self, load: Callable[[], Engine]) -> None:
        try:
            engine = load()
            self.loaded.set_result(engine)
            self._serve(engine)
        except Exception as error:
            if self.loaded.done():
                logger.exception("the engine crashed")
            else:
                self.loaded.set_exception(error)
        finally:
            self.ended.set_result(None)

    def _serve(self, engine: Engine) -> None:
        while True:
            arrived = [] if engine.busy else [self._inbox.get()]
            arrived += [self._inbox.get() for _ in range(self._inbox.qsize())]
            refusals = []
            for work in arrived:
                if work is None:
                    return
                for request in work.requests:
                    try:
                        engine.add(request)
                    except InvalidRequest as error:  # the router checks too, so this is its fault
                        refusals.append(Output(request.id, error=str(error)))
                for request_id in work.cancelled:
                    engine.cancel(request_id)
            self._report(Step(refusals + engine.step(), engine.usage()))
