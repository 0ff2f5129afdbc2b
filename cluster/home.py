"""What a cluster keeps from run to run: by default its ledger, the admin key and Ray's token."""

import contextlib
import getpass
import os
import secrets
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock

from volery.common.userfiles import read_text
from volery.protos.api.errors import SetupError
from volery.router.accounts.records import IN_MEMORY

_LEAST_KEY_CHARACTERS = 16


def home() -> Path:
    if chosen := os.environ.get("VOLERY_HOME"):
        return Path(chosen).expanduser().resolve()
    return Path(os.environ.get("XDG_DATA_HOME") or user_home() / ".local/share") / "volery"


def user_home() -> Path:
    try:
        return Path.home()
    except RuntimeError as error:
        raise SetupError("this user has no home folder; set HOME") from error


def name_unknown_user() -> None:
    """For an id with no entry in passwd, as in some containers. torch names a cache by its user."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["LOGNAME"] = f"uid_{os.getuid()}"


def ledger_location(chosen: str | None, cluster_name: str) -> str:
    """A URL, `:memory:` or an absolute path. The environment keeps a password out of `ps`."""
    if not (location := chosen or os.environ.get("VOLERY_LEDGER")):
        return str(_made_home() / f"{quote(cluster_name, safe='')}.db")
    return str(Path(location).expanduser().resolve()) if is_file(location) else location


def is_file(location: str) -> bool:
    return "://" not in location and location != IN_MEMORY


def find_admin_key() -> str | None:
    """From VOLERY_ADMIN_KEY, or else from a file that only this user can read."""
    source = "VOLERY_ADMIN_KEY"
    if not (key := os.environ.get(source, "").strip()):
        if not (file := _admin_key_file()):
            return None
        source, key = str(file), read_text(file).strip()
    if len(key) < _LEAST_KEY_CHARACTERS or not (key.isascii() and key.isprintable()):
        raise SetupError(f"{source} must be at least {_LEAST_KEY_CHARACTERS} ASCII characters")
    return key


def _admin_key_file() -> Path | None:
    """A client needs no home of its own, and may have been given another user's."""
    with contextlib.suppress(SetupError, OSError):
        if (file := home() / "admin.key").exists():
            return file
    return None


def admin_key(create: bool = False) -> str:
    if create and not find_admin_key():
        _create(_made_home() / "admin.key", "VOLERY_ADMIN_KEY")
    if not (key := find_admin_key()):
        raise SetupError(f"no admin key: {home() / 'admin.key'} is absent, so set VOLERY_ADMIN_KEY")
    return key


def ray_token() -> tuple[str, str]:
    """A private Ray's token, and where it is. It is kept for browsers and Prometheus."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token, "RAY_AUTH_TOKEN"
    _create(file := _made_home() / "ray.token", "RAY_AUTH_TOKEN")
    if len(token := read_text(file).strip()) < _LEAST_KEY_CHARACTERS:
        raise SetupError(f"{file} must be at least {_LEAST_KEY_CHARACTERS} characters")
    return token, str(file)


def _create(file: Path, variable: str) -> None:
    try:
        if file.exists():  # the folder may be read-only
            return
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                (draft := file.with_suffix(".new")).touch(0o600)
                draft.write_text(f"va-{secrets.token_hex(28)}\n")
                draft.rename(file)
    except OSError as error:
        raise SetupError(
            f"cannot write {file}: {error.strerror}; set VOLERY_HOME or {variable}"
        ) from error


def _made_home() -> Path:
    try:
        home().mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make {home()}: {error.strerror}; set VOLERY_HOME") from error
    return home()
