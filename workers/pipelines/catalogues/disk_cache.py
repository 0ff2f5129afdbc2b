"""Keeps what was worked out from a catalogue's file, so that the next load only maps it.

It is a cache: what is missing, damaged or cannot be written costs time and nothing else.
"""

import logging
import sqlite3
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from xxhash import xxh3_128_digest, xxh3_128_hexdigest

from volery.kernels.cpu.build import BuildError, cache_folder
from volery.workers.pipelines.catalogues.table import Arrays

logger = logging.getLogger(__name__)

FORMAT = 2  # raise it when a file would be read otherwise, too
_VERSIONS_KEPT = 3  # for each purpose
_TEXTS_AT_ONCE = 1024  # a load that is cut short loses no more
_FAULTS = OSError, BuildError, SafetensorError, sqlite3.Error


def cached_arrays(purpose: object, source: str, make: Callable[[], Arrays]) -> Arrays:
    """`purpose` is all that the arrays depend on, apart from the file whose digest is `source`.

    Of the workers that share a cache, one makes them and the others wait.
    """
    with ExitStack() as stack:
        with suppress(*_FAULTS):
            return load_file(_folder(purpose) / f"{source}.safetensors")
        with suppress(*_FAULTS):
            (folder := _folder(purpose)).mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(folder / "lock"))
            return load_file(folder / f"{source}.safetensors")
        arrays = make()
        try:
            _store(arrays, _folder(purpose) / f"{source}.safetensors")
        except _FAULTS as error:
            logger.warning("a catalogue's index is not cached: %s", error)
        return arrays


def cached_vectors(
    purpose: object, texts: Sequence[str], embed: Callable[[list[str]], Tensor]
) -> Tensor:
    """Only the texts that are new for this purpose are embedded."""
    matrix = None
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        part = texts[start : start + _TEXTS_AT_ONCE]
        keys = {text: xxh3_128_digest(text.encode()) for text in part}
        known = _exchange(purpose, list(keys.values()), {})
        if missing := [text for text, key in keys.items() if key not in known]:
            vectors = zip(missing, embed(missing).numpy(), strict=True)
            known |= (new := {keys[text]: vector.tobytes() for text, vector in vectors})
            _exchange(purpose, [], new)
            if len(texts) > _TEXTS_AT_ONCE:
                logger.info("embedded %d of %d items", start + len(part), len(texts))
        found = np.stack([np.frombuffer(known[keys[text]], np.float32) for text in part])
        matrix = torch.empty(len(texts), found.shape[1]) if matrix is None else matrix
        matrix[start : start + len(part)] = torch.from_numpy(found)
    assert matrix is not None
    return matrix


def _exchange(purpose: object, wanted: list[bytes], new: dict[bytes, bytes]) -> dict[bytes, bytes]:
    """Stores the new vectors, and returns those that it has of the wanted."""
    with suppress(*_FAULTS):
        (folder := _folder(purpose)).mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(folder / "vectors.db")) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS vectors (text BLOB PRIMARY KEY, vector BLOB)")
            db.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", new.items())
            places = ", ".join("?" * len(wanted))
            return dict(db.execute(f"SELECT * FROM vectors WHERE text IN ({places})", wanted))
    return {}


def _folder(purpose: object) -> Path:
    name = xxh3_128_hexdigest(repr(purpose).encode())
    return cache_folder() / "catalogues" / f"format{FORMAT}-{name}"


def _store(arrays: Arrays, file: Path) -> None:
    draft = file.with_suffix(".partial")
    try:
        save_file(arrays, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    files = sorted(file.parent.glob("*.safetensors"), key=lambda x: x.stat().st_mtime_ns)
    for old in files[:-_VERSIONS_KEPT]:
        old.unlink()
