"""Names for full KV blocks. A block's hash covers every token up to its end.

xxHash is fast but not collision-proof, so a pool also compares the tokens. The tiers keep no
tokens, and go by a *key*, which is chained in the same way but cannot be made to collide.
"""

import hashlib
import struct
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence

from xxhash import xxh3_64_intdigest

from volery.protos.api.request import Adapter

KEY_BYTES = 16


def cache_namespace(model: str, tenant: str = "", salt: str = "") -> bytes:
    """The first link of a chain: blocks are shared only within one namespace.

    Each field is tagged and counted, so that ("ab", "c") and ("a", "bc") stay apart.
    """
    fields = {b"m": model.encode(), b"t": tenant.encode(), b"s": salt.encode()}
    return b"".join(b"%b%d:%b" % (tag, len(value), value) for tag, value in fields.items())


def with_adapter(namespace: bytes, adapter: Adapter | None) -> bytes:
    """An adapter's contents, and not its name, keep its blocks apart."""
    return b"a%b:%b" % (adapter.digest.encode(), namespace) if adapter else namespace


def root_hash(namespace: bytes) -> int:
    return xxh3_64_intdigest(namespace)


def block_hash(parent: int, token_ids: Sequence[int]) -> int:
    """`parent` is the hash of the block before, or the root hash."""
    return xxh3_64_intdigest(array("i", token_ids), parent)


def block_key(parent: bytes, contents: "array[int] | bytes") -> bytes:
    """A chain starts with a model's fingerprint, and then the namespace."""
    (digest := hashlib.sha256(parent)).update(contents)
    return digest.digest()[:KEY_BYTES]


def extra_key(block: bytes) -> bytes:
    return block_key(block, b"extra")


def reusable_hashes(namespace: bytes, prompt_ids: Sequence[int], block_size: int) -> list[int]:
    """`block_hash` of each block that may come from a cache: a prompt's last token always runs."""
    # From a list, the unsigned type is three times as quick, and the bytes are the same.
    ids = prompt_ids if isinstance(prompt_ids, array) else array("I", prompt_ids)
    blocks = struct.unpack_from(f"{4 * block_size}s" * ((len(ids) - 1) // block_size), ids)
    last, digest = root_hash(namespace), xxh3_64_intdigest
    return [last := digest(block, last) for block in blocks]


def shared_depth(a: Sequence[int], b: Sequence[int], most: int) -> int:
    """How many leading hashes two chains have in common, of their first `most`, which is not 0."""
    if a[most - 1] == b[most - 1]:
        return most
    return bisect_left(range(most), True, key=lambda i: a[i] != b[i])


def extra_hash(block: int) -> int:
    """Under this name a worker reports that a block has its snapshot, or its windows' KV."""
    return block ^ 0x9E3779B97F4A7C15


def resumable_depth(depth: int, resume_blocks: int, has_extra: Callable[[int], bool]) -> int:
    """Of `depth` cached blocks, the most that a hit can use: its last `resume_blocks` must each
    have their extra. That is none with full attention, one with recurrent layers, or a window's."""
    i = depth
    while i > max(depth - resume_blocks, 0):
        i -= 1
        if not has_extra(i):
            depth = i
    return depth
