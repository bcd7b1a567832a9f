"""Who uses which page of the cache, and which unused pages still hold a prefix worth finding."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from hocket.runtime.scheduler.host_pages import HostPages


class PagePool:
    def __init__(self, size: int, host_size: int = 0) -> None:
        self.size, self.host = size, HostPages(host_size)
        self._users = [0] * size
        self.extra_users = 0  # of all pages, beyond each one's first
        self._blank = list(range(size - 1, -1, -1))
        # Cached and unused, the next to be evicted first. Those in `_saved` are older, and were copied to the host.
        self._saved: OrderedDict[int, None] = OrderedDict()
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._saved) + len(self._idle)

    def __contains__(self, name: bytes) -> bool:
        return name in self._page_of or name in self.host

    def fits(self, names: Sequence[bytes], count: int) -> bool:
        in_use = sum(self._users[self._page_of[name]] > 0 for name in names if name in self._page_of)
        return count + len(names) - in_use <= self.free

    def take(self, names: Sequence[bytes], count: int) -> list[int]:
        """The pages of those cached names, and `count` more. They must fit."""
        pages = self._gather(names) + [self._take_blank() for _ in range(count)]
        self.host.note_use(pages)
        return pages

    def hold(self, name: bytes) -> int | None:
        """Its page, unless that was evicted."""
        if (page := self._page_of.get(name)) is not None:
            self.extra_users += self._users[page] > 0
            self._users[page] += 1
            self._idle.pop(page, None)
            self._saved.pop(page, None)
        return page

    def bring_back(self, names: Sequence[bytes], most: int) -> bool:
        """Moves that many of the named pages from the host, where any are; they must fit. Says if it moved some."""
        if not (away := [name for name in names if name not in self._page_of]):
            return False
        self.host.keep(reversed(away))
        self.release(self._gather([name for name in names if name in self._page_of] + away[:most]))
        return True

    def save_ahead(self, spare: int, most: int) -> None:
        """Copies the next pages to be evicted, until `spare` can be taken without waiting for a copy."""
        for _ in range(min(spare - len(self._blank) - len(self._saved), most, len(self._idle))):
            page, _ = self._idle.popitem(last=False)
            self.host.save(self._hash_of[page], page)
            self._saved[page] = None

    def publish(self, page: int, name: bytes) -> None:
        if name not in self._page_of:
            self._page_of[name], self._hash_of[page] = page, name

    def forget(self, name: bytes) -> None:
        """Its users keep the page, and no other request finds it."""
        self.host.forget(name)
        if (page := self._page_of.pop(name, None)) is None:
            return
        del self._hash_of[page]
        if not self._users[page]:
            self._idle.pop(page, None)
            self._saved.pop(page, None)
            self._blank.append(page)

    def release(self, pages: Iterable[int]) -> None:
        for page in reversed(list(pages)):  # A prefix is evicted from its end, which keeps the rest findable.
            self._users[page] -= 1
            if self._users[page]:
                self.extra_users -= 1
            elif page in self._hash_of:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _gather(self, names: Sequence[bytes]) -> list[int]:
        away = [name for name in names if self.hold(name) is None]
        self.host.reserve(away)
        for name in away:
            self.publish(page := self._take_blank(), name)
            self.host.load(name, page)
        return [self._page_of[name] for name in names]

    def _take_blank(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = (self._saved or self._idle).popitem(last=False)
            del self._page_of[name := self._hash_of.pop(page)]
            self.host.save(name, page)
        self._users[page] = 1
        return page
