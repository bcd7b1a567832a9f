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
    """One rank's groups. Each has a communicator and a stream of its own, so that none waits behind another."""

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
    """Rank 0 brings a `listener` at the address `store`, since torch by itself would listen on every interface."""
    apply_settings(rank, interface, shares_gpu)
    listener_fd = listener.detach() if listener else None
    host, port = store
    tcp_store = dist.TCPStore(
        host_name=host, port=port, world_size=size, is_master=rank == 0, timeout=_PATIENCE, master_listen_fd=listener_fd
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=tcp_store, rank=rank, world_size=size, timeout=_PATIENCE)
    return World(rank=rank, device=device, store=tcp_store)


class World(NamedTuple):
    """All ranks must form the same groups in the same order, also those that they are not in."""

    rank: int
    device: torch.device
    store: dist.Store

    def barrier(self) -> None:
        """Waits for all ranks. It goes through the store, which spares NCCL a communicator of all ranks."""
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        size = dist.get_world_size()
        earlier_arrivals = self.store.add("arrivals", 1) - 1
        number, num_waiting = divmod(earlier_arrivals, size)
        if num_waiting == size - 1:
            self.store.set(f"barrier {number}", "")
        self.store.wait([f"barrier {number}"])

    def group(self, choices: Iterable[Sequence[int]]) -> Group:
        """Forms a group of each of `choices`. Returns the one with this rank in it, or else a group of one."""
        own = Group()
        for ranks in choices:
            if len(ranks) > 1:
                handle = dist.new_group(list(ranks), _PATIENCE)
                if self.rank in ranks:
                    own = Group(rank=ranks.index(self.rank), size=len(ranks), handle=handle)
        return own

    def groups(self, tp_groups: list[range], ep_groups: list[range], pipelines: list[range]) -> Groups:
        pp_prev = Group()
        pp_next = Group()
        for pipeline in pipelines:
            for hop in itertools.pairwise(pipeline):
                pair = self.group([hop])
                if pair.size == 1:
                    continue  # This rank is at neither end of the hop.
                if pair.rank == 0:
                    pp_next = pair
                else:
                    pp_prev = pair
        return Groups(
            tp=self.group(tp_groups),
            ep=self.group(ep_groups),
            pp_prev=pp_prev,
            pp_next=pp_next,
            pp_ends=self.group((ranks[0], ranks[-1]) for ranks in pipelines if len(ranks) > 1),
        )
