"""The keys of `--api-key`, which become digests before anything else can see them."""

import logging
import os

from volery.common.userfiles import blaming
from volery.protos.api.errors import SetupError
from volery.router.accounts.records import key_digest

logger = logging.getLogger(__name__)

_MAX_KEY_CHARACTERS = 4096


def digest_of(key: object) -> str:
    """An empty key is most likely a shell's variable that was not set."""
    key = key.strip() if isinstance(key, str) else ""
    if not (0 < len(key) <= _MAX_KEY_CHARACTERS and key.isascii() and key.isprintable()):
        raise SetupError(f"a key must be from 1 to {_MAX_KEY_CHARACTERS:,} ASCII characters")
    return key_digest(key)


def digests_from_environment() -> list[str]:
    if not (key := os.environ.get("VLLM_API_KEY")):
        return []
    logger.info("VLLM_API_KEY is set, so callers need that key or a tenant's")
    with blaming("VLLM_API_KEY: "):
        return [digest_of(key)]
