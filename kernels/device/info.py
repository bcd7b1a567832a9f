"""What a kernel may assume about the GPU, and the two halves of a dependent launch."""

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
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use

    @property
    def roomy(self) -> bool:
        """Whether shared memory holds the deep pipelines that were measured on an H100."""
        return self.shared_bytes >= 227 * 1024


@functools.cache
def device_info(device: torch.device) -> DeviceInfo:
    if device.type == "cpu":  # Triton's interpreter
        return DeviceInfo(0, 4, 0)
    gpu: Any = torch.cuda.get_device_properties(device)
    return DeviceInfo(gpu.major * 10 + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def enter_device(device: torch.device) -> None:
    """Each new thread calls this before it touches CUDA. Otherwise it opens a context of about 800 MiB on GPU 0."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


_DEPENDENT = contextvars.ContextVar("dependent", default=True)


@contextlib.contextmanager
def independent_launches() -> Iterator[None]:
    """For callers other than the engine, whose weights and tables the kernel just before may have written."""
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
