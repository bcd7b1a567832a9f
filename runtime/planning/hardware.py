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
    capability: int = 0  # The compute capability, as in 90 for sm_90.
    bandwidth: float | None = None  # Bytes a second from its memory.
    flops: float | None = None  # In dense 16-bit products.
    source: str = "datasheet"  # Where those two rates come from.
    shares_host_memory: bool = False
    link: str | None = None  # What connects the GPUs of a node.
    link_bandwidth: float | None = None  # Bytes a second that one GPU can send, always from a datasheet.


def _gpu(name: str, gib: float, sm: int, tb_per_s: float, tflops: float, link: str, link_gb_per_s: float) -> Hardware:
    return Hardware(
        kind="cuda",
        name=name,
        memory_bytes=int(gib * GIB),
        capability=sm,
        bandwidth=float(round(tb_per_s * 1e12)),
        flops=tflops * 1e12,
        link=link,
        link_bandwidth=link_gb_per_s * 1e9,
    )


# The memory is what CUDA reports, which is a little under the nominal size.
PROFILES = {
    "a100": _gpu("A100-SXM4-80GB", gib=79.2, sm=80, tb_per_s=2.039, tflops=312, link="NVLink", link_gb_per_s=300),
    "h100": replace(
        _gpu("H100 80GB HBM3", gib=79.18, sm=90, tb_per_s=3.18, tflops=798, link="NVLink", link_gb_per_s=450),
        source="measured",
    ),
    "h200": _gpu("H200", gib=139.7, sm=90, tb_per_s=4.8, tflops=989, link="NVLink", link_gb_per_s=450),
    "b200": _gpu("B200", gib=178.3, sm=100, tb_per_s=7.7, tflops=2250, link="NVLink", link_gb_per_s=900),
    "l40s": _gpu("L40S", gib=44.4, sm=89, tb_per_s=0.864, tflops=362, link="PCIe", link_gb_per_s=32),
    "rtx4090": _gpu("GeForce RTX 4090", gib=23.5, sm=89, tb_per_s=1.008, tflops=165, link="PCIe", link_gb_per_s=32),
}
# The first compute capability whose tensor cores multiply each code.
_EIGHT_BIT_CAPABILITIES: dict[Code, int] = {"int8": 80, "fp8": 89}
# Values of the driver's CUdevice_attribute.
_INTEGRATED = 18
_MEMORY_KHZ = 36
_BUS_BITS = 37
_MAJOR = 75
_MINOR = 76


def eight_bit_codes(hardware: Hardware, activations: str) -> frozenset[Code]:
    """The weights' codes that the device multiplies by 8-bit activations. `activations` is --quantize-activations."""
    if activations == "off":
        return frozenset()
    if hardware.kind == "cpu":  # A CPU gains nothing from them, but can show what they would cost in quality.
        return frozenset(_EIGHT_BIT_CAPABILITIES if activations == "on" else ())
    return frozenset(code for code, first in _EIGHT_BIT_CAPABILITIES.items() if hardware.capability >= first)


def is_eight_bit(scheme: Scheme | None, codes: frozenset[Code]) -> bool:
    return scheme is not None and scheme.activations and scheme.code in codes


def detect_gpu(index: int = 0) -> Hardware | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device = ctypes.c_int()
    memory = ctypes.c_size_t()
    name = ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), index):
        return None
    driver.cuDeviceTotalMem_v2(ctypes.byref(memory), device)
    driver.cuDeviceGetName(name, len(name), device)

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    transfers_per_second = 2e3 * attribute(_MEMORY_KHZ)  # There are two in each clock cycle.
    found = Hardware(
        kind="cuda",
        name=name.value.decode().removeprefix("NVIDIA "),
        memory_bytes=memory.value,
        capability=attribute(_MAJOR) * 10 + attribute(_MINOR),
        bandwidth=transfers_per_second * attribute(_BUS_BITS) / 8 or None,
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
    """The host's available memory, within the limit of the container if there is one."""
    free = int(psutil.virtual_memory().available)
    limit_file = Path("/sys/fs/cgroup/memory.max")
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    if limit == "max":
        return free
    return min(free, int(limit) - psutil.Process().memory_info().rss)
