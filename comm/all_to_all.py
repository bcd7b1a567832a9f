"""Dispatches tokens to the dp ranks that hold their experts, and brings the experts' outputs back."""

from collections.abc import Callable

import torch
from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.moe.dispatch import DispatchBuffer


class AllToAll:
    """One round trip: the constructor sends the tokens, `answer` sends the outputs, and `arrived` returns those.

    The first two return while their transfer is on its way, so that another micro-batch can compute meanwhile.
    """

    def __init__(self, dispatched: DispatchBuffer, ep_group: Group, padded: bool) -> None:
        """If `padded`, every rank sends the same number of rows, and the host need not know what is in them.

        Otherwise the ranks first tell each other their counts, and the host waits for those.
        """
        self.places = dispatched.places
        self._group = ep_group
        rows = dispatched.rows
        if padded:
            self._send_counts = [len(rows) // ep_group.size] * ep_group.size
            self._receive_counts = self._send_counts
        else:
            receive_counts = torch.empty_like(dispatched.counts)
            wait = ep_group.start_all_to_all(receive_counts, dispatched.counts)
            wait()
            # One download brings both lists to the host.
            self._send_counts, self._receive_counts = torch.stack([dispatched.counts, receive_counts]).tolist()
        self._start(rows[: sum(self._send_counts)], self._send_counts, self._receive_counts)

    def answer(self, compute: Callable[[Tensor], Tensor]) -> None:
        """Runs `compute` on the tokens that have arrived, and sends each row of its result back to the token's rank."""
        outputs = compute(self.arrived())
        self._start(outputs, send_counts=self._receive_counts, receive_counts=self._send_counts)

    def arrived(self) -> Tensor:
        """Waits for the transfer that was started last, and returns the rows that it brought."""
        self._wait()
        return self._arriving

    def _start(self, rows: Tensor, send_counts: list[int], receive_counts: list[int]) -> None:
        self._arriving = rows.new_empty(sum(receive_counts), rows.shape[1])
        self._wait = self._group.start_all_to_all(self._arriving, rows, receive_counts, send_counts)
