"""Names for full KV blocks. A block's hash covers every token up to its end. Internal.

xxHash is fast but not collision-proof, so whoever reuses KV also compares the contents.
"""

from array import array
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest


def cache_namespace(model: str, tenant: str = "", salt: str = "") -> bytes:
    """The first link of a chain: blocks are shared only within one namespace.

    Each field is tagged and counted, so that ("ab", "c") and ("a", "bc") stay apart.
    """
    fields = {b"m": model.encode(), b"t": tenant.encode(), b"s": salt.encode()}
    return b"".join(b"%b%d:%b" % (tag, len(value), value) for tag, value in fields.items())


def root_hash(namespace: bytes) -> int:
    return xxh3_64_intdigest(namespace)


def block_hash(parent: int, token_ids: Sequence[int]) -> int:
    """`parent` is the hash of the block before, or the root hash."""
    return xxh3_64_intdigest(array("i", token_ids), parent)
