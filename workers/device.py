"""Finds a rank's device, and measures how much of its memory is really free."""

import os
import socket

import psutil
import torch

from hocket.runtime.errors import ConfigError
from hocket.runtime.planning.hardware import Hardware, detect_cpu, detect_gpu, free_host_bytes
from hocket.runtime.protocol.deployment import Deployment
from hocket.workers.toolchain import check_c_compiler, why_torch_finds_no_gpu


def open_device(wanted: str, index: int) -> torch.device:
    # Without this, blocks freed by steps of one size pile up unused beside those of another.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # The kernels are tuned with fused multiply-adds. Triton 3.9 warns that it will stop making them by default.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        host = socket.gethostname()
        if cause := why_torch_finds_no_gpu():
            raise ConfigError(f"The GPU of {host} cannot be used: {cause}, or pass --device cpu.")
        if wanted == "cuda":
            raise ConfigError(f"torch {torch.__version__} finds no CUDA GPU on {host}. Try --device cpu.")
        return torch.device("cpu")
    check_c_compiler()
    device = torch.device("cuda", index % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def describe(device: torch.device) -> tuple[Hardware, str]:
    """Returns the device's hardware, and an id that is the same for all ranks that share it."""
    if device.type == "cpu":
        return detect_cpu(), socket.gethostname()
    gpu = detect_gpu(device.index)
    if not gpu:
        raise ConfigError(f"torch has a GPU on {socket.gethostname()}, but it is not NVIDIA's. Try --device cpu.")
    return gpu, str(torch.cuda.get_device_properties(device).uuid)


def count_neighbours(device: torch.device, deployment: Deployment) -> int:
    """Returns how many ranks of other replicas use this device.

    On one machine the ranks of all replicas take the devices in turn. Ray gives each rank a device of its own.
    """
    options = deployment.options
    if options.ray_address:
        return 0
    num_devices = torch.cuda.device_count() if device.type == "cuda" else 1
    replica_size = options.parallel.ranks
    users = range(device.index or 0, options.replicas * replica_size, num_devices)
    return sum(1 for global_rank in users if global_rank // replica_size != deployment.replica)


def used_bytes(device: torch.device) -> int:
    """Returns the memory that all processes use on a GPU, or that this process uses on the CPU."""
    if device.type == "cpu":
        return int(psutil.Process().memory_info().rss)
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def free_bytes(device: torch.device, hardware: Hardware) -> int:
    if hardware.shares_host_memory:
        return free_host_bytes()  # CUDA would count the host's file cache as taken.
    free, _ = torch.cuda.mem_get_info(device)
    return free
