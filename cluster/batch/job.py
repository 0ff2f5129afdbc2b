"""One run of a batch: it finds the rows that have no result, and sends those."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, aclosing
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from volery.cluster.batch.progress import Display, Tally
from volery.cluster.batch.results import Results
from volery.cluster.batch.rows import Row, Rows
from volery.cluster.batch.sender import Endpoint, Sender
from volery.cluster.signals import on_signals
from volery.protos.api.errors import SetupError


class Job:
    def __init__(
        self,
        source: Path,
        target: Path,
        files: ExitStack,
        *,
        reorder: bool,
        background: bool,
        retry_failed: bool,
    ) -> None:
        """It needs no cluster yet. `files` keeps both files open."""
        try:
            _check_paths(source, target)
            self._rows = Rows(source, files.enter_context(source.open("rb")), background)
            rows = self._rows.scan()
        except OSError as error:
            raise SetupError(f"cannot read {error.filename or source}: {error.strerror}") from error
        self._results = Results(target, files)
        done = self._results.resume({row.id for row in rows}, retry_failed)
        succeeded = sum(done.values())
        self.tally = Tally(len(rows), succeeded, len(done) - succeeded, resumed=len(done))
        self.pending = [row for row in rows if not row.fault and row.id not in done]
        for row in rows:
            if row.fault and row.id not in done:
                self._results.add(row)
                self.tally.failed += 1
        if reorder:
            self.pending.sort(key=lambda row: row.prefix_key)
        # A row is paid for once for each output, however many runs send it.
        self._key_suffix = xxh3_64_hexdigest(os.fsencode(target.resolve()))

    def run(self, endpoint: Endpoint, concurrency: int, retry_s: float) -> None:
        """Raises SetupError, or KeyboardInterrupt for a stop signal. The results so far stay."""
        start = time.monotonic()
        try:
            asyncio.run(self._send_all(endpoint, concurrency, retry_s))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            self.tally.seconds = time.monotonic() - start
            self._results.sync()

    async def _send_all(self, endpoint: Endpoint, concurrency: int, retry_s: float) -> None:
        display, rows = Display(self.tally), iter(self.pending)
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task
        # A signal stops it between two results, and not in the middle of one.
        with on_signals(lambda _: loop.call_soon_threadsafe(task.cancel)):
            async with aclosing(Sender(endpoint, retry_s, display.note_retry)) as sender:
                await sender.check()
                async with asyncio.TaskGroup() as tasks:
                    showing = tasks.create_task(display.run())
                    count = min(concurrency, len(self.pending))
                    await asyncio.wait(
                        [tasks.create_task(self._send_each(rows, sender)) for _ in range(count)]
                    )
                    showing.cancel()

    async def _send_each(self, rows: Iterator[Row], sender: Sender) -> None:
        for row in rows:
            url, body = self._rows.request(row)
            reply = await sender.send(url, body, row.id, f"{row.id}-{self._key_suffix}")
            self._results.add(row, reply)
            self.tally.add(reply)


def _check_paths(source: Path, target: Path) -> None:
    for path in (source, target):
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} must be a plain file, as it is read more than once")
    if target.exists() and source.samefile(target):
        raise SetupError(f"{source} is both the input and the output; name another output")
