"""Builds the C++ that ships with the package, on first use.

A library is cached under a digest of its sources, the flags, the torch version and the CPU's
features, so a cache folder may be shared by unlike machines.
"""

import hashlib
import logging
import os
import platform
import shlex
import subprocess
import sys
from pathlib import Path

import torch
from filelock import FileLock

from volery.kernels.cpu.tuning import this_cpu, tuning_flags

logger = logging.getLogger(__name__)


class BuildError(RuntimeError):
    """There is no compiler, or it failed, or there is nowhere to put its output."""


def cache_folder() -> Path:
    """Where Volery keeps what it can rebuild."""
    if chosen := os.environ.get("VOLERY_CACHE"):
        return Path(chosen)
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "volery"
    except RuntimeError as error:
        raise BuildError("this user has no home folder; set VOLERY_CACHE") from error


def library_path(source: Path) -> Path:
    """Where the shared library of `source` and the headers beside it is, once it is built."""
    digest = hashlib.sha256(repr((_flags(), torch.__version__, this_cpu().features)).encode())
    for file in [source, *sorted(source.parent.glob("*.h"))]:
        digest.update(file.read_bytes())
    return cache_folder() / "native" / f"{source.stem}-{digest.hexdigest()[:20]}.so"


def build_library(source: Path) -> Path:
    """Compile it, unless it is cached."""
    library = library_path(source)
    try:
        if library.exists():
            return library
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(source, library)
    except OSError as error:
        raise BuildError(
            f"cannot write to {library.parent}: {error.strerror}; set VOLERY_CACHE"
        ) from error
    return library


def load_library(source: Path) -> None:
    """Register with torch what `source` defines."""
    library = build_library(source)
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise BuildError(f"{library} does not load; delete it to have it rebuilt") from error


def _flags() -> list[str]:
    flags = ["-std=c++20", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-fPIC", "-shared"]
    flags.append("-march=native" if platform.machine() == "x86_64" else "-mcpu=native")
    if sys.platform != "darwin":  # Apple's compiler has no OpenMP: there the kernels use one core
        flags.append("-fopenmp")
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return flags + tuning_flags(this_cpu()) + shlex.split(os.environ.get("VOLERY_CXXFLAGS", ""))


def _compile(source: Path, library: Path) -> None:
    logger.info("building %s for this CPU; later starts reuse it", source.name)
    root = Path(torch.__file__).parent
    unfinished = library.with_suffix(".partial")
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *_flags(),
        *("-isystem", str(root / "include"), str(source), "-o", str(unfinished)),
        *(f"-L{root / 'lib'}", "-ltorch_cpu", "-lc10"),
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError as error:
        raise BuildError(f"cannot run {command[0]}: {error.strerror}; set CXX") from error
    if result.returncode:
        log = library.with_suffix(".log")
        log.write_text(f"{shlex.join(command)}\n{result.stdout}{result.stderr}")
        raise BuildError(f"{command[0]} failed; its output is in {log}")
    unfinished.replace(library)
