"""Picks a request's replica: the one with most of its prompt cached, unless that one is overloaded.

What a replica has cached is estimated from the prompts that it was sent. So a burst of requests with a new prefix
also stays on one replica.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from hocket.runtime.protocol.inputs import ExtraKey
from hocket.runtime.scheduler.page_hashes import extend_hashes

# A replica is overloaded if it has more requests than LOAD_RATIO times those of the idlest replica, plus LOAD_SLACK.
LOAD_RATIO = 1.5
LOAD_SLACK = 8


class Router:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        # By replica: the hashes of the pages that it probably has, with the next one to be evicted first.
        self._cached: dict[int, OrderedDict[bytes, None]] = {}
        self._capacity: dict[int, int] = {}

    def reset(self, replica: int, num_pages: int) -> None:
        """Notes that a replica has started, with an empty cache of that size."""
        self._cached[replica] = OrderedDict()
        self._capacity[replica] = num_pages

    def route(self, token_ids: Sequence[int], loads: Mapping[int, int], extra_keys: Sequence[ExtraKey] = ()) -> int:
        """Returns one of the replicas in `loads`, which counts the requests of each."""
        num_pages = (len(token_ids) - 1) // self._page_size  # The last token is always computed.
        page_hashes = extend_hashes([], token_ids, self._page_size, num_pages, extra_keys)
        max_load = LOAD_RATIO * min(loads.values()) + LOAD_SLACK
        candidates = [replica for replica, load in loads.items() if load <= max_load]

        def preference(replica: int) -> tuple[int, int, int]:
            """Most hits first, then fewest requests, then the emptiest cache."""
            cached = self._cached[replica]
            num_hits = sum(page_hash in cached for page_hash in page_hashes)
            return num_hits, -loads[replica], -len(cached)

        chosen = max(candidates, key=preference)
        self._remember(chosen, page_hashes)
        return chosen

    def _remember(self, replica: int, page_hashes: list[bytes]) -> None:
        cached = self._cached[replica]
        for page_hash in reversed(page_hashes):  # A prefix is evicted from its end.
            cached[page_hash] = None
            cached.move_to_end(page_hash)
        while len(cached) > self._capacity[replica]:
            cached.popitem(last=False)
