"""What a device can do: from a list of known GPUs, or asked of this machine's driver without loading torch."""

import ctypes
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError

GIB = 2**30


class Hardware(Struct, frozen=True):
    kind: Literal["cuda", "cpu"]
    name: str
    memory_bytes: int
    capability: int = 0  # 90 for sm_90
    bandwidth: float | None = None  # bytes a second
    flops: float | None = None  # in dense 16-bit products
    source: str = "datasheet"  # of those two rates
    shares_host_memory: bool = False


# Memory is what CUDA reports, a little under the nominal size.
PROFILES = {
    "a100": Hardware("cuda", "A100-SXM4-80GB", int(79.2 * GIB), 80, 2.039e12, 312e12),
    "h100": Hardware("cuda", "H100 80GB HBM3", int(79.18 * GIB), 90, 3.18e12, 798e12, "measured"),
    "h200": Hardware("cuda", "H200", int(139.7 * GIB), 90, 4.8e12, 989e12),
    "b200": Hardware("cuda", "B200", int(178.3 * GIB), 100, 7.7e12, 2250e12),
    "l40s": Hardware("cuda", "L40S", int(44.4 * GIB), 89, 864e9, 362e12),
    "rtx4090": Hardware("cuda", "GeForce RTX 4090", int(23.5 * GIB), 89, 1.008e12, 165e12),
}
# CUdevice_attribute
_INTEGRATED, _MEMORY_KHZ, _BUS_BITS, _MAJOR, _MINOR = 18, 36, 37, 75, 76


def detect_gpu(index: int = 0) -> Hardware | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, memory, name = ctypes.c_int(), ctypes.c_size_t(), ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    driver.cuDeviceGetName(name, len(name), device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    found = Hardware(
        kind="cuda",
        name=name.value.decode().removeprefix("NVIDIA "),
        memory_bytes=memory.value,
        capability=attribute(_MAJOR) * 10 + attribute(_MINOR),
        bandwidth=2e3 * attribute(_MEMORY_KHZ) * attribute(_BUS_BITS) / 8 or None,
        source="memory clock",
        shares_host_memory=bool(attribute(_INTEGRATED)),
    )
    known = next((profile for profile in PROFILES.values() if profile.name == found.name), found)
    return replace(found, bandwidth=known.bandwidth, flops=known.flops, source=known.source)


def detect_cpu() -> Hardware:
    return Hardware("cpu", "the CPU", free_host_bytes(), shares_host_memory=True)


def detect(wanted: str) -> Hardware:
    gpu = None if wanted == "cpu" else detect_gpu()
    if wanted == "cuda" and not gpu:
        raise ConfigError(f"This machine has no CUDA GPU. Name one with --gpu: {', '.join(PROFILES)}.")
    return gpu or detect_cpu()


def free_host_bytes() -> int:
    free, group = int(psutil.virtual_memory().available), Path("/sys/fs/cgroup/memory.max")
    limit = group.read_text().strip() if group.exists() else "max"  # a container's
    return free if limit == "max" else min(free, int(limit) - psutil.Process().memory_info().rss)
