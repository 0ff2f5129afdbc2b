"""The output file, which is also the only record of what is done.

Each result is one appended line, whose `id` names its row. So a kill leaves at most a torn last
line, and no second file can disagree with this one.
"""

import codecs
import fcntl
import os
import shutil
import time
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from volery.cluster.batch.rows import ID_PREFIX, Fault, Row
from volery.protos.api.errors import SetupError

_LINE_START = b'{"id":"' + ID_PREFIX.encode()
_SYNC_PERIOD_S = 1.0


class Reply(NamedTuple):
    status: int
    body: Any
    fault: Fault | None


class Results:
    """`files` keeps the file open, and locked against other runs."""

    def __init__(self, path: Path, files: ExitStack) -> None:
        self.path, self._files, self._synced_at = path, files, time.monotonic()
        with self._writing():
            self._file = self._open(path)

    def resume(self, ids: Container[str], retry_failed: bool) -> dict[str, bool]:
        """The rows that have results, each with whether it succeeded.

        The file is left as it is unless every line belongs to one of `ids`, or is to be retried.
        """
        done: dict[str, bool] = {}
        end, any_dropped = 0, False
        with self._writing():
            for number, end, result in self._read():  # noqa: B007
                if retry_failed and result["error"]:
                    any_dropped = True
                elif result["id"] in ids:
                    done[result["id"]] = not result["error"]
                else:
                    advice = "give --retry-failed" if result["error"] else "name another output"
                    raise SetupError(
                        f"{self.path}, line {number}: the row of this result (custom_id "
                        f"{result.get('custom_id')!r}) has changed or is gone; {advice}"
                    )
            if any_dropped:
                self._drop_failed()
            elif self._file.truncate(end):
                self._file.seek(end - 1)
                self._file.write(b"\n" * (self._file.read(1) != b"\n"))
        return done

    def add(self, row: Row, reply: Reply | None = None) -> None:
        """With no reply, the result is the row's own fault."""
        fault = reply.fault if reply else row.fault
        response = reply and {"status_code": reply.status, "request_id": row.id, "body": reply.body}
        error = fault and {**fault._asdict(), "line": row.line}
        result = {"id": row.id, "custom_id": row.custom_id, "response": response, "error": error}
        with self._writing():
            self._file.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
            self._file.flush()
        if time.monotonic() > self._synced_at + _SYNC_PERIOD_S:
            self.sync()

    def sync(self) -> None:
        with self._writing():
            self._file.flush()
            os.fsync(self._file.fileno())
        self._synced_at = time.monotonic()

    def _read(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Each whole result, with its line's number and where that ends."""
        end = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            end += len(line)
            if not (text := line.removeprefix(codecs.BOM_UTF8).strip()):
                continue
            try:
                result = orjson.loads(text)
            except orjson.JSONDecodeError:
                start = text.rstrip(b"\0")[: len(_LINE_START)]  # a power cut may leave zeros
                if not line.endswith(b"\n") and _LINE_START.startswith(start):
                    return
                result = None
            match result:
                case {"id": str(name), "error": _} if name.startswith(ID_PREFIX):
                    yield number, end, result
                case _:
                    raise SetupError(
                        f"{self.path}, line {number}: not a result of `volery batch`; "
                        "name another output"
                    )

    def _drop_failed(self) -> None:
        """A copy takes the file's place, so that a kill leaves one or the other whole."""
        real = self.path.resolve()
        copy = self._open(draft := real.with_name(f".{real.name}.volery-draft"))
        copy.truncate(0)
        shutil.copymode(real, draft)
        for _, _, result in self._read():
            if not result["error"]:
                copy.write(orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE))
        self._file = copy
        self.sync()
        draft.replace(real)

    def _open(self, path: Path) -> BinaryIO:
        file = path.open("a+b")
        self._files.callback(self._close, file)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(f"another run is writing {self.path}") from None
        return file

    def _close(self, file: BinaryIO) -> None:
        with self._writing():
            file.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self.path}: {error.strerror}") from error
