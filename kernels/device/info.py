"""What a kernel may assume about the GPU, and both sides of a programmatic dependent launch (PDL)."""

import contextlib
import contextvars
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


class DeviceInfo(NamedTuple):
    capability: int  # 90 for sm_90, and 0 in Triton's interpreter
    multiprocessors: int
    shared_bytes: int  # the most shared memory that one program may use

    @property
    def roomy(self) -> bool:
        """Whether shared memory holds the deep pipelines that were measured on an H100."""
        return self.shared_bytes >= 227 * 1024


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    if device.type == "cpu":  # Kernels run in Triton's interpreter.
        return DeviceInfo(capability=0, multiprocessors=4, shared_bytes=0)
    gpu: Any = torch.cuda.get_device_properties(device)
    return DeviceInfo(
        capability=gpu.major * 10 + gpu.minor,
        multiprocessors=gpu.multi_processor_count,
        shared_bytes=gpu.shared_memory_per_block_optin,
    )


def enter_device(device: torch.device) -> None:
    """Each new thread calls this before it touches CUDA. Otherwise it opens a context of about 800 MiB on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


_DEPENDENT = contextvars.ContextVar("dependent", default=True)


@contextlib.contextmanager
def independent_launches() -> Iterator[None]:
    """Turns PDL off. Outside the engine, the previous kernel may have written a kernel's weights or tables."""
    token = _DEPENDENT.set(False)
    try:
        yield
    finally:
        _DEPENDENT.reset(token)


def dependent_launch(device: torch.device) -> dict[str, bool]:
    """Launch options that let a kernel start while the one before it still runs."""
    supported = device_info(device).capability >= 90 and _DEPENDENT.get()
    return {"PDL": supported, "launch_pdl": supported}


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, then waits until all earlier ones have finished.

    Before this call a program may read only what is constant over a step: weights, the batch and the page table.
    It may write nothing. Every program must reach it, even an idle one, or the kernels after it would not wait either.
    """
    if PDL:
        gdc_launch_dependents()
        gdc_wait()
