"""The limit on a request's lists, which is checked before any work on their entries."""

from collections.abc import Sized
from typing import TypeVar

from hocket.runtime.errors import RequestError

MAX_ENTRIES = 2**19  # twice the largest vocabularies
S = TypeVar("S", bound=Sized)


def bounded(name: str, entries: S) -> S:
    if len(entries) > MAX_ENTRIES:
        raise RequestError(f"{name} has {len(entries)} entries, and may have up to {MAX_ENTRIES}.")
    return entries
