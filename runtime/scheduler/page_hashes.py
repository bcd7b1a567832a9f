"""Page hashes, by which the prefix cache finds pages and the router estimates what each replica has cached."""

import hashlib
import struct
from array import array
from collections.abc import Sequence

from hocket.runtime.protocol.inputs import ExtraKey

_HASH_BYTES = 32
_NO_PARENT = bytes(_HASH_BYTES)


def extend_hashes(
    hashes: list[bytes],
    token_ids: Sequence[int],
    page_size: int,
    num_pages: int,
    extra_keys: Sequence[ExtraKey] = (),
    tokens_after: int = 0,
) -> list[bytes]:
    """Appends to `hashes` until it covers the first `num_pages` pages, and returns it.

    A page's hash covers the hash of the page before it, its own tokens, and the extra keys that begin within it.
    It also covers `tokens_after` more tokens, for a cache whose entries depend on those.
    """
    for start in range(len(hashes) * page_size, num_pages * page_size, page_size):
        stop = start + page_size
        parent = hashes[-1] if hashes else _NO_PARENT
        content = parent + array("i", token_ids[start : stop + tokens_after]).tobytes()
        for key in extra_keys:
            if start <= key.first_token < stop:
                # With its length in front, one key cannot be mistaken for two.
                content += struct.pack("<ii", key.first_token, len(key.digest)) + key.digest
        hashes.append(hashlib.blake2b(content, digest_size=_HASH_BYTES).digest())
    return hashes
