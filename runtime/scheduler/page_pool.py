"""The KV cache's pages: how many requests use each, and which unused ones still hold a prefix worth finding.

A page is in use, blank, or cached. A cached page has no users, but can be found by its page hash until it is evicted.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from hocket.runtime.scheduler.host_pages import HostPages


class PagePool:
    def __init__(self, size: int, host_size: int = 0) -> None:
        self.size = size
        self.host = HostPages(host_size)
        self.num_extra_users = 0  # The users of all pages, not counting the first user of each.
        self._num_users = [0] * size
        self._blank = list(reversed(range(size)))
        # The cached pages, with the next to be evicted first. Those in `_saved` are older, and the host has a copy.
        self._saved: OrderedDict[int, None] = OrderedDict()
        self._unsaved: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._saved) + len(self._unsaved)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of or page_hash in self.host

    def num_needed(self, hashes: Sequence[bytes], num_new: int) -> int:
        """Returns how many free pages `take` would use up. A page that is already in use costs none."""
        on_device = (self._page_of[page_hash] for page_hash in hashes if page_hash in self._page_of)
        num_in_use = sum(1 for page in on_device if self._num_users[page])
        return num_new + len(hashes) - num_in_use

    def take(self, hashes: Sequence[bytes], num_new: int) -> list[int]:
        """Returns the pages with those hashes, followed by `num_new` blank ones. Enough pages must be free."""
        pages = self._gather(hashes)
        pages += [self._take_blank() for _ in range(num_new)]
        self.host.note_use(pages)
        return pages

    def hold(self, page_hash: bytes) -> int | None:
        """Adds a user to the page with that hash, and returns it. Returns None if the device does not have it."""
        page = self._page_of.get(page_hash)
        if page is None:
            return None
        if self._num_users[page]:
            self.num_extra_users += 1
        self._num_users[page] += 1
        self._unsaved.pop(page, None)
        self._saved.pop(page, None)
        return page

    def bring_back(self, hashes: Sequence[bytes], max_pages: int) -> bool:
        """Has the next step load up to `max_pages` of those pages from the host, unless it already loads others.

        Returns whether any of the pages is still on the host or on its way. Enough pages must be free for all.
        """
        on_host = [page_hash for page_hash in hashes if page_hash not in self._page_of]
        if not on_host:
            return self.host.is_loading_for_later(hashes)
        self.host.keep(reversed(on_host))
        if not self.host.has_loads:
            on_device = [page_hash for page_hash in hashes if page_hash in self._page_of]
            # Holding the pages on the device keeps them from being evicted to make room for the others.
            self.release(self._gather(on_device + on_host[:max_pages]))
        return True

    def save_ahead(self, num_spare: int, max_pages: int) -> None:
        """Copies the next pages to be evicted to the host, until `num_spare` can be taken without waiting for that."""
        num_missing = num_spare - len(self._blank) - len(self._saved)
        for _ in range(min(num_missing, max_pages, len(self._unsaved))):
            page, _ = self._unsaved.popitem(last=False)
            self.host.save(self._hash_of[page], page)
            self._saved[page] = None

    def publish(self, page: int, page_hash: bytes) -> None:
        """Lets other requests find a full page, unless another page already has the same contents."""
        if page_hash not in self._page_of:
            self._page_of[page_hash] = page
            self._hash_of[page] = page_hash

    def forget(self, page_hash: bytes) -> None:
        """Takes a page out of the prefix cache. Its users keep it, but no other request finds it."""
        self.host.forget(page_hash)
        page = self._page_of.pop(page_hash, None)
        if page is None:
            return
        del self._hash_of[page]
        if not self._num_users[page]:
            self._unsaved.pop(page, None)
            self._saved.pop(page, None)
            self._blank.append(page)

    def release(self, pages: Iterable[int]) -> None:
        # In reverse, so that a prefix is evicted from its end, and the rest of it can still be found.
        for page in reversed(list(pages)):
            self._num_users[page] -= 1
            if self._num_users[page]:
                self.num_extra_users -= 1
            elif page in self._hash_of:
                self._unsaved[page] = None
            else:
                self._blank.append(page)

    def _gather(self, hashes: Sequence[bytes]) -> list[int]:
        """Holds the pages with those hashes, and has the next step load those that only the host has."""
        on_host = []
        for page_hash in hashes:
            if self.hold(page_hash) is None:
                on_host.append(page_hash)
        self.host.reserve(on_host)
        for page_hash in on_host:
            page = self._take_blank()
            self.publish(page, page_hash)
            self.host.load(page_hash, page)
        return [self._page_of[page_hash] for page_hash in hashes]

    def _take_blank(self) -> int:
        page = self._blank.pop() if self._blank else self._evict()
        self._num_users[page] = 1
        return page

    def _evict(self) -> int:
        page, _ = (self._saved or self._unsaved).popitem(last=False)
        page_hash = self._hash_of.pop(page)
        del self._page_of[page_hash]
        self.host.save(page_hash, page)
        return page
