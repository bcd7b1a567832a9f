"""Sends parcels of tokens to the lanes that hold their experts, and brings the results home."""

from collections.abc import Callable

import torch
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.moe.dispatch import DispatchBuffer


class AllToAll:
    """Each method returns while its transfer is on its way, so that another exchange can compute meanwhile.

    Padded, every lane sends the same number of parcels, and the host need not know what is in them. Otherwise the
    lanes first tell each other their counts, and the host waits for those.
    """

    def __init__(self, dispatched: DispatchBuffer, lanes: Group, padded: bool) -> None:
        self.places, self._lanes, parcels = dispatched.places, lanes, dispatched.parcels
        self._outgoing = self._incoming = [len(parcels) // lanes.size] * lanes.size
        if not padded:
            lanes.start_all_to_all(incoming := torch.empty_like(dispatched.counts), dispatched.counts)()
            self._outgoing, self._incoming = torch.stack([dispatched.counts, incoming]).tolist()
        self._start(parcels[: sum(self._outgoing)], self._outgoing, self._incoming)

    def answer(self, compute: Callable[[Tensor], Tensor]) -> None:
        """Returns a row for each parcel that arrived."""
        self._start(compute(self.arrived()), self._incoming, self._outgoing)

    def arrived(self) -> Tensor:
        self._wait()
        return self._arriving

    def _start(self, x: Tensor, outgoing: list[int], incoming: list[int]) -> None:
        self._arriving = x.new_empty(sum(incoming), x.shape[1])
        self._wait = self._lanes.start_all_to_all(self._arriving, x, incoming, outgoing)
