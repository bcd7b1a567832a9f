"""Which evicted pages host memory holds, and the copies that the next step makes to and from it."""

from collections import OrderedDict
from collections.abc import Iterable

from hocket.runtime.protocol.worker_messages import Copies


class HostPages:
    def __init__(self, size: int) -> None:
        self.size = size
        self._blank = list(range(size))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # the next to be overwritten first
        self._loading: dict[bytes, int] = {}  # A step saves before it loads, so it must not save into these.
        self._saves: dict[int, int] = {}  # slot: page
        self._loads: dict[int, int] = {}  # page: slot
        self._busy: set[int] = set()
        self._awaited = False

    def __contains__(self, name: bytes) -> bool:
        return name in self._slots or name in self._loading

    def keep(self, names: Iterable[bytes]) -> None:
        for name in names:
            if name in self._slots:
                self._slots.move_to_end(name)

    def save(self, name: bytes, page: int) -> None:
        if name in self:
            self.keep([name])
        elif self._blank or self._slots:
            self._slots[name] = self._blank.pop() if self._blank else self._slots.popitem(last=False)[1]
            self._saves[self._slots[name]] = page
            self._busy.add(page)

    def forget(self, name: bytes) -> None:
        if name in self._slots:
            self._blank.append(self._slots.pop(name))

    def reserve(self, names: Iterable[bytes]) -> None:
        """For `load`, whose pages may have to be saved first."""
        self._loading |= {name: self._slots.pop(name) for name in names if name in self._slots}

    def load(self, name: bytes, page: int) -> None:
        self._loads[page] = self._loading[name]
        self._busy.add(page)

    def note_use(self, pages: Iterable[int]) -> None:
        """The next step may compute with these."""
        self._awaited |= bool(self._busy) and not self._busy.isdisjoint(pages)

    def take_copies(self) -> Copies | None:
        if not self._busy:
            return None
        copies = Copies([(p, s) for s, p in self._saves.items()], list(self._loads.items()), self._awaited)
        for name, slot in self._loading.items():  # The GPU has them too, so they are the least loss.
            self._slots[name] = slot
            self._slots.move_to_end(name, last=False)
        self._loading, self._saves, self._loads, self._busy, self._awaited = {}, {}, {}, set(), False
        return copies
