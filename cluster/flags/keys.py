"""The keys of `--api-key`, which become digests before anything else can see them."""

import logging
import os
from collections.abc import Mapping
from typing import Any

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


def with_environment_key(values: Mapping[str, Any]) -> Mapping[str, Any]:
    """A model that joins a cluster has that cluster's keys."""
    key = os.environ.get("VLLM_API_KEY")
    if not key or values.get("api_key_digests") or values.get("join"):
        return values
    logger.info("VLLM_API_KEY is set, so callers need that key or a tenant's")
    with blaming("VLLM_API_KEY: "):
        return {**values, "api_key_digests": [digest_of(key)]}
