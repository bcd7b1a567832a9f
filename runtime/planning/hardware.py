"""What a device can do: from a list of known GPUs, or asked of this machine's driver without loading torch."""

import ctypes
from pathlib import Path
from typing import Literal

import psutil
from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import Code, Scheme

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
    link: str | None = None  # between the GPUs of a node
    link_bandwidth: float | None = None  # bytes a second that one GPU can send, always from a datasheet


def _gpu(
    name: str, gib: float, sm: int, bandwidth: float, flops: float, link: str, sent: float, source: str = "datasheet"
) -> Hardware:
    return Hardware("cuda", name, int(gib * GIB), sm, bandwidth, flops, source, link=link, link_bandwidth=sent)


# Memory is what CUDA reports, a little under the nominal size.
PROFILES = {
    "a100": _gpu("A100-SXM4-80GB", 79.2, 80, 2.039e12, 312e12, "NVLink", 300e9),
    "h100": _gpu("H100 80GB HBM3", 79.18, 90, 3.18e12, 798e12, "NVLink", 450e9, "measured"),
    "h200": _gpu("H200", 139.7, 90, 4.8e12, 989e12, "NVLink", 450e9),
    "b200": _gpu("B200", 178.3, 100, 7.7e12, 2250e12, "NVLink", 900e9),
    "l40s": _gpu("L40S", 44.4, 89, 864e9, 362e12, "PCIe", 32e9),
    "rtx4090": _gpu("GeForce RTX 4090", 23.5, 89, 1.008e12, 165e12, "PCIe", 32e9),
}
# CUdevice_attribute
_INTEGRATED, _MEMORY_KHZ, _BUS_BITS, _MAJOR, _MINOR = 18, 36, 37, 75, 76


def eight_bit_codes(hardware: Hardware, activations: str) -> frozenset[Code]:
    """Those that the device multiplies by 8-bit activations. `activations` is --quantize-activations."""
    least: dict[Code, int] = {"int8": 80, "fp8": 89}
    if hardware.kind == "cpu":  # It gains nothing, but can show what they would cost in quality.
        return frozenset(least if activations == "on" else ())
    return frozenset(code for code, sm in least.items() if activations != "off" and hardware.capability >= sm)


def is_eight_bit(scheme: Scheme | None, codes: frozenset[Code]) -> bool:
    return scheme is not None and scheme.activations and scheme.code in codes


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
    return replace(
        known, memory_bytes=found.memory_bytes, capability=found.capability, shares_host_memory=found.shares_host_memory
    )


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
