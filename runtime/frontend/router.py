"""Picks a request's replica: the one with most of its prompt cached, unless that one is overloaded.

What each has cached is estimated from what it was sent, so a burst with a new prefix stays together too.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.scheduler.page_hashes import extend_hashes

# Overloaded is more requests than this many times the idlest replica's, and this many more.
LOAD_RATIO, LOAD_SLACK = 1.5, 8


class Router:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._pages: dict[int, OrderedDict[bytes, None]] = {}  # by replica; the next to be evicted first
        self._room: dict[int, int] = {}

    def reset(self, replica: int, pages: int) -> None:
        """It has started, with an empty cache of that size."""
        self._pages[replica], self._room[replica] = OrderedDict(), pages

    def route(self, token_ids: Sequence[int], loads: Mapping[int, int], extra_keys: Sequence[ExtraKey] = ()) -> int:
        """`loads` counts the requests of each replica that may be chosen."""
        names = extend_hashes([], token_ids, self._page_size, (len(token_ids) - 1) // self._page_size, extra_keys)
        most = LOAD_RATIO * min(loads.values()) + LOAD_SLACK

        def merit(replica: int) -> tuple[int, int, int]:
            pages = self._pages[replica]
            return sum(name in pages for name in names), -loads[replica], -len(pages)

        chosen = max((replica for replica, load in loads.items() if load <= most), key=merit)
        pages = self._pages[chosen]
        for name in reversed(names):  # A prefix is evicted from its end.
            pages[name] = None
            pages.move_to_end(name)
        while len(pages) > self._room[chosen]:
            pages.popitem(last=False)
        return chosen
