"""Tells a server's callers apart by their API keys, and keeps their cached pages apart."""

import hashlib
import hmac
from collections.abc import Sequence
from typing import Any, NewType

import msgspec

from hocket.runtime.errors import RequestError

# A caller is the index of the key that it gave.
Caller = NewType("Caller", int)
ANYONE = Caller(-1)  # Without keys, all callers are one.
MAX_SALT_CHARACTERS = 1024


def authenticate(api_keys: Sequence[str], authorization: str | None) -> Caller | None:
    """The caller that sent this `authorization` header, or None if it holds none of the keys."""
    if not api_keys:
        return ANYONE
    scheme, _, token = (authorization or "").partition(" ")
    if scheme.lower() != "bearer":
        return None
    given = token.strip().encode()
    matches = [hmac.compare_digest(given, key.encode()) for key in api_keys]
    return Caller(matches.index(True)) if any(matches) else None


def page_salt(caller: Caller, cache_salt: Any) -> bytes:
    """What a request's page hashes start from. A prefix hit would otherwise confirm another caller's prompt."""
    if cache_salt is not None and not (isinstance(cache_salt, str) and 0 < len(cache_salt) <= MAX_SALT_CHARACTERS):
        raise RequestError(f"cache_salt must be a string of 1 to {MAX_SALT_CHARACTERS} characters.")
    owner = msgspec.msgpack.encode([caller, (cache_salt or "").encode(errors="surrogatepass")])
    # The personalization keeps a salt from ever equalling the hash of a page.
    return hashlib.blake2b(owner, digest_size=32, person=b"page salt").digest()
