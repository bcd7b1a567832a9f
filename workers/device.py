"""Finds a rank's device, and measures how much of its memory the cache can have."""

import os
import socket
from pathlib import Path

import psutil
import torch

from hocket.kernels.chip import chip_of
from hocket.runtime.errors import ConfigError
from hocket.runtime.planner import Hardware

MIB = 2**20
CONTEXT_BYTES = 512 * MIB  # what CUDA takes before the first measurement can be made
GRAPH_BYTES = 512 * MIB  # executable graphs, and kernels that libraries load late


def open_device(wanted: str, rank: int) -> torch.device:
    # Without this, blocks freed by steps of one size pile up unused beside those of another.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError(f"torch {torch.__version__} finds no CUDA GPU on {socket.gethostname()}. Try --device cpu.")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def describe(device: torch.device) -> tuple[Hardware, str]:
    """The device, and a name for it that is the same for all ranks that share it."""
    if device.type == "cpu":
        return Hardware("cpu", "the CPU", _free_host_bytes()), socket.gethostname()
    gpu = torch.cuda.get_device_properties(device)
    return Hardware("cuda", gpu.name, torch.cuda.mem_get_info(device)[0], chip_of(device).capability), str(gpu.uuid)


def cache_bytes(device: torch.device, free_at_start: int, utilization: float, sharers: int) -> int:
    """Call it once every rank has its weights and has run its largest step."""
    if device.type == "cpu":  # Half stays for activations and for other programs.
        return _free_host_bytes() // (2 * sharers)
    torch.cuda.synchronize(device)
    activations = torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = utilization * total - (free_at_start - free) - CONTEXT_BYTES
    # Graphs keep their activations in a pool of their own, beside those of the steps that are too long for one.
    return max(0, int(min(allowed, free - GRAPH_BYTES) / sharers) - 2 * activations - GRAPH_BYTES)


def _free_host_bytes() -> int:
    free, group = int(psutil.virtual_memory().available), Path("/sys/fs/cgroup/memory.max")
    limit = group.read_text().strip() if group.exists() else "max"  # a container's
    return free if limit == "max" else min(free, int(limit) - psutil.Process().memory_info().rss)
