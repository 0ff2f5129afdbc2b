"""Names all but the tokens that decides the bytes of a page."""

import hashlib
import secrets

from xxhash import xxh3_128

from volery.common.hub import weight_files
from volery.workers.kv.layout import KVLayout
from volery.workers.models.decoder import Decoder

_PAGE_FORMAT = 1  # goes up with any change to what a kernel keeps in a page, or how


def fingerprint(decoder: Decoder, layout: KVLayout, quantization: str | None) -> bytes:
    """It reads the weights' files, as their names and dates differ from node to node. Weights that
    come from no files share nothing with any others."""
    if not (folder := decoder.folder):
        return secrets.token_bytes(16)
    kernels, digest = decoder.kernels, xxh3_128()
    how = kernels.name, kernels.device.type, kernels.dtype, layout.dtype, quantization
    digest.update(repr([_PAGE_FORMAT, *how, layout.block_size, decoder.config.pages]).encode())
    digest.update(repr(decoder.config.ropes).encode())
    for table in decoder.ropes:  # some scalings depend on max_context
        digest.update(table[1].cpu().numpy().tobytes())
    for path in [folder / "config.json", *weight_files(folder)]:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.digest()
