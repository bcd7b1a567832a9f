"""Ranks that work together, and their collectives: NCCL between GPUs, gloo between CPUs."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hocket.kernels.all_reduce import SymmetricBuffer

Wait = Callable[[], object]  # On a GPU, calling it makes the stream wait, and not the host.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # torch 2.11 has the latter.


class Group:
    """A group of one has no handle. What a `start_` method is given must stay untouched until its Wait was called."""

    def __init__(self, rank: int = 0, size: int = 1, handle: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.handle = handle
        self.symmetric_buffer: SymmetricBuffer | None = None

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def start_all_reduce(self, x: Tensor) -> Wait:
        return _waiter(dist.all_reduce(x, group=self.handle, async_op=True))

    def gather_columns(self, x: Tensor) -> Tensor:
        """Joins each rank's [n, width] into [n, size * width], on every rank."""
        if self.size == 1:
            return x
        by_rank = x.new_empty(self.size, *x.shape)
        _all_gather(by_rank.flatten(0, 1), x, self.handle)
        return by_rank.transpose(0, 1).flatten(1)

    def start_all_to_all(
        self, out: Tensor, x: Tensor, incoming: list[int] | None = None, outgoing: list[int] | None = None
    ) -> Wait:
        """The lists count the rows from and to each rank. Without them, all ranks get the same number."""
        return _waiter(dist.all_to_all_single(out, x, incoming, outgoing, self.handle, async_op=True))

    def start_send(self, x: Tensor) -> Wait:
        """Sends to the other rank of a group of two."""
        return self._start_in_pair(dist.isend, x)

    def start_receive(self, out: Tensor) -> Wait:
        return self._start_in_pair(dist.irecv, out)

    def _start_in_pair(self, operation: Callable[..., Any], x: Tensor) -> Wait:
        """A batch of one uses the group's communicator. For a plain send, torch would make another, and warn."""
        (work,) = dist.batch_isend_irecv([dist.P2POp(operation, x, group=self.handle, group_peer=1 - self.rank)])
        return lambda: (work.wait(), x)  # The reference keeps `x` alive until then.


def _waiter(work: Any) -> Wait:
    wait: Wait = work.wait
    return wait
