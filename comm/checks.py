"""Collectives on numbers that every rank can predict, so that each can check what it received."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.comm.groups import Groups
from hocket.comm.process_group import Group

# Some fabrics carry small messages and stall on large ones, as where nodes disagree on the MTU. NCCL also connects
# each of its algorithms at the first size that needs it, and that takes GPU memory, so it must precede the cache.
START_CHECK_BYTES = (2**8, 2**14, 2**17, 2**20, 2**22, 2**25)
_PERIOD = 251  # A prime, so that a piece that lands in the wrong place shows. Smaller integers are exact in bfloat16.


class WrongResult(RuntimeError):
    """A collective delivered other numbers than it should have."""


class Check(NamedTuple):
    """One collective over fixed buffers, so that a CUDA graph can hold it. Each `trial` has other numbers."""

    name: str
    fill: Callable[[int], object]  # Writes a trial's input.
    run: Callable[[], object]
    result: Tensor
    expected: Callable[[int], Tensor]

    def verify(self, trial: int, run: Callable[[], object] | None = None, where: str = "") -> None:
        """Raises WrongResult if any number is wrong. `run` may replay a graph in place of the collective itself."""
        self.fill(trial)
        run = run or self.run
        run()
        wrong = int((self.result != self.expected(trial)).sum())
        if wrong:
            size = f"{self.result.nbytes:,} bytes{where}"
            raise WrongResult(f"the {self.name} of {size} gave {wrong:,} wrong numbers of {self.result.numel():,}")


def pattern(like: Tensor, offset: int) -> Tensor:
    """Integers that count up from `offset`, in the shape of `like`."""
    period = (torch.arange(_PERIOD, device=like.device) + offset) % _PERIOD
    repeated = period.to(like.dtype).repeat(like.numel() // _PERIOD + 1)
    return repeated[: like.numel()].view(like.shape)


def summand(like: Tensor, group: Group, trial: int) -> Tensor:
    """Returns this rank's addend of `pattern(like, trial)`. Any sum of such addends is exact, in any order."""
    whole = pattern(like, trial)
    period = torch.arange(_PERIOD, device=like.device)
    # Each integer is divided evenly, and its remainder goes to the first ranks.
    addends = period // group.size + torch.where(group.rank < period % group.size, 1, 0)
    return addends.to(like.dtype)[whole.int()]


def all_reduce_check(group: Group, x: Tensor) -> Check:
    return Check(
        name="all-reduce",
        fill=lambda trial: x.copy_(summand(x, group, trial)),
        run=lambda: group.all_reduce(x),
        result=x,
        expected=lambda trial: pattern(x, trial),
    )


def all_gather_check(group: Group, x: Tensor) -> Check:
    """Here and below, `x` has a row for each rank."""
    mine = torch.empty_like(x[:1])
    return Check(
        name="all-gather",
        fill=lambda trial: mine.copy_(pattern(x, trial)[group.rank]),
        run=lambda: x.copy_(group.gather_columns(mine).view(x.shape)),
        result=x,
        expected=lambda trial: pattern(x, trial),
    )


def all_to_all_check(group: Group, x: Tensor) -> Check:
    received = torch.empty_like(x)

    def row(sender: int, receiver: int, trial: int) -> Tensor:
        return pattern(x[0], trial + 17 * sender + 3 * receiver)

    return Check(
        name="all-to-all",
        fill=lambda trial: torch.stack([row(group.rank, peer, trial) for peer in range(group.size)], out=x),
        run=lambda: group.start_all_to_all(received, x)(),
        result=received,
        expected=lambda trial: torch.stack([row(peer, group.rank, trial) for peer in range(group.size)]),
    )


def send_check(pair: Group, x: Tensor, sender: int) -> Check:
    start = pair.start_send if pair.rank == sender else pair.start_receive
    offset = 0 if pair.rank == sender else 1  # The receiver starts with other numbers than it should end with.
    return Check(
        name="send",
        fill=lambda trial: x.copy_(pattern(x, trial + offset)),
        run=lambda: start(x)(),
        result=x,
        expected=lambda trial: pattern(x, trial),
    )


def check_links(groups: Groups, dtype: torch.dtype, device: torch.device, progress: Callable[[int, int], None]) -> None:
    """Runs each link's collectives at small and large sizes, which also makes NCCL connect."""

    def buffer(group: Group, size: int) -> Tensor:
        row_length = math.ceil(size / (group.size * dtype.itemsize))
        return torch.empty(group.size, row_length, dtype=dtype, device=device)

    for trial, size in enumerate(START_CHECK_BYTES, 1):
        if groups.tp.size > 1:
            all_reduce_check(groups.tp, buffer(groups.tp, size)).verify(trial)
            all_gather_check(groups.tp, buffer(groups.tp, size)).verify(trial)
        if groups.ep.size > 1:
            all_to_all_check(groups.ep, buffer(groups.ep, size)).verify(trial)
        for pair, sender in (groups.pp_prev, 0), (groups.pp_next, 0), (groups.pp_ends, 1):
            if pair.size > 1:
                send_check(pair, buffer(pair, size), sender).verify(trial)
        progress(trial, len(START_CHECK_BYTES))
