"""Which evicted pages host memory holds, and the copies that the next step makes to and from it."""

from collections import OrderedDict
from collections.abc import Iterable

from hocket.runtime.protocol.worker_messages import Copies


class HostPages:
    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size))
        self._host_page_of: OrderedDict[bytes, int] = OrderedDict()  # The next to be overwritten comes first.
        # The rest is about the next step.
        self._loading: dict[bytes, int] = {}  # The step saves before it loads, so it must not save into these.
        self._saves: dict[int, int] = {}  # Maps a host page to the device page that is copied into it.
        self._loads: dict[int, int] = {}  # Maps a device page to the host page that is copied into it.
        self._busy: set[int] = set()  # The device pages of all these copies.
        self._awaited = False  # Whether the step computes with a busy page.

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._host_page_of or page_hash in self._loading

    @property
    def has_loads(self) -> bool:
        return bool(self._loads)

    def is_loading_for_later(self, hashes: Iterable[bytes]) -> bool:
        """Whether the next step loads any of those pages without waiting for them."""
        return not self._awaited and not self._loading.keys().isdisjoint(hashes)

    def keep(self, hashes: Iterable[bytes]) -> None:
        """Makes those pages the last to be overwritten."""
        for page_hash in hashes:
            if page_hash in self._host_page_of:
                self._host_page_of.move_to_end(page_hash)

    def save(self, page_hash: bytes, page: int) -> None:
        if page_hash in self:
            self.keep([page_hash])
            return
        if self._blank:
            host_page = self._blank.pop()
        elif self._host_page_of:
            _, host_page = self._host_page_of.popitem(last=False)
        else:
            return
        self._host_page_of[page_hash] = host_page
        self._saves[host_page] = page
        self._busy.add(page)

    def forget(self, page_hash: bytes) -> None:
        if page_hash in self._host_page_of:
            self._blank.append(self._host_page_of.pop(page_hash))

    def reserve(self, hashes: Iterable[bytes]) -> None:
        """Protects pages that are about to be loaded from the saves that make room for them on the device."""
        for page_hash in hashes:
            if page_hash in self._host_page_of:
                self._loading[page_hash] = self._host_page_of.pop(page_hash)

    def load(self, page_hash: bytes, page: int) -> None:
        self._loads[page] = self._loading[page_hash]
        self._busy.add(page)

    def note_use(self, pages: Iterable[int]) -> None:
        """Notes that the next step may compute with these device pages."""
        if self._busy and not self._busy.isdisjoint(pages):
            self._awaited = True

    def take_copies(self) -> Copies | None:
        if not self._busy:
            return None
        copies = Copies(
            saves=[(page, host_page) for host_page, page in self._saves.items()],
            loads=list(self._loads.items()),
            awaited=self._awaited,
        )
        # The device now has the loaded pages too, so overwriting them on the host loses least.
        for page_hash, host_page in self._loading.items():
            self._host_page_of[page_hash] = host_page
            self._host_page_of.move_to_end(page_hash, last=False)
        self._loading = {}
        self._saves = {}
        self._loads = {}
        self._busy = set()
        self._awaited = False
        return copies
