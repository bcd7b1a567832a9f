"""The ranks that share a model's layers, and their collectives: NCCL between GPUs, gloo between CPUs."""

import datetime
import ipaddress
import os
import socket

import torch
import torch.distributed as dist
from torch import Tensor

_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after torch 2.11


class Group:
    """A group of one needs no process group, and its collectives do nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sums in place."""
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def gather_columns(self, x: Tensor) -> Tensor:
        """[n, width] from each rank -> [n, size * width] on every rank."""
        if self.size == 1:
            return x
        parts = x.new_empty(self.size, *x.shape)
        _all_gather(parts.flatten(0, 1), x)
        return parts.transpose(0, 1).flatten(1)


def join_group(
    rank: int,
    size: int,
    store: tuple[str, int],
    listener: socket.socket | None,
    device: torch.device,
    shared_device: bool,
    timeout: float,
) -> Group:
    """Rank 0 brings the `listener` at `store`: left to itself, torch would listen on every interface."""
    if size == 1:
        return Group()
    if ipaddress.ip_address(store[0]).is_loopback:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shared_device and device.type == "cuda":
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts, which then talk over sockets.
        os.environ.update(NCCL_HOSTID=f"hocket-rank-{rank}", NCCL_IB_DISABLE="1")
    # A rank may wait this long for another that is still reading its weights.
    patience = datetime.timedelta(seconds=max(timeout, 3600))
    meeting = dist.TCPStore(*store, size, rank == 0, patience, master_listen_fd=listener.detach() if listener else None)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=meeting, rank=rank, world_size=size, timeout=patience)
    return Group(rank, size)
