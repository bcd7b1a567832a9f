"""Joins a replica's ranks, and forms the groups that one of them belongs to."""

import datetime
import itertools
import socket
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from hocket.comm.process_group import Group
from hocket.comm.settings import apply_settings

# A rank waits for as long as another needs to fetch its weights. The controller has the deadlines.
_PATIENCE = datetime.timedelta(days=7)


class Groups(NamedTuple):
    """Each has a communicator and a stream of its own, so that none waits in line behind another."""

    tp: Group = Group()  # The ranks that share a layer.
    ep: Group = Group()  # The ranks that exchange routed tokens.
    pp_prev: Group = Group()  # The previous stage, and this one.
    pp_next: Group = Group()  # This stage, and the next.
    pp_ends: Group = Group()  # The first stage, and the last.


def join_world(
    rank: int,
    size: int,
    store: tuple[str, int],
    listener: socket.socket | None,
    interface: str,
    device: torch.device,
    shares_gpu: bool,
) -> "World":
    """Rank 0 brings the `listener` at `store`: left to itself, torch would listen on every interface."""
    apply_settings(rank, interface, shares_gpu)
    listening = listener.detach() if listener else None
    meeting = dist.TCPStore(*store, size, rank == 0, _PATIENCE, master_listen_fd=listening)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=_PATIENCE)
    return World(rank, device, meeting)


class World(NamedTuple):
    """All ranks must form the same groups in the same order, also those that they are not in."""

    rank: int
    device: torch.device
    store: dist.Store

    def barrier(self) -> None:
        """Through the store, which spares NCCL a communicator of all ranks."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        size = dist.get_world_size()
        turn, place = divmod(self.store.add("arrivals", 1) - 1, size)
        if place == size - 1:
            self.store.set(f"barrier {turn}", "")
        self.store.wait([f"barrier {turn}"])

    def group(self, choices: Iterable[Sequence[int]]) -> Group:
        """The one of `choices` that has this rank."""
        handles = [(ranks, dist.new_group(list(ranks), _PATIENCE)) for ranks in choices if len(ranks) > 1]
        mine = (Group(ranks.index(self.rank), len(ranks), handle) for ranks, handle in handles if self.rank in ranks)
        return next(mine, Group())

    def groups(self, tp_groups: list[range], ep_groups: list[range], pipelines: list[range]) -> Groups:
        hops = [hop for pipeline in pipelines for hop in itertools.pairwise(pipeline)]
        pairs = [pair for hop in hops if (pair := self.group([hop])).size > 1]
        return Groups(
            tp=self.group(tp_groups),
            ep=self.group(ep_groups),
            pp_prev=next((pair for pair in pairs if pair.rank == 1), Group()),
            pp_next=next((pair for pair in pairs if pair.rank == 0), Group()),
            pp_ends=self.group((ranks[0], ranks[-1]) for ranks in pipelines if len(ranks) > 1),
        )
