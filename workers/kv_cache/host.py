"""Keeps evicted pages in pinned host memory, and copies them on a stream of their own."""

import contextlib
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.runtime.planning.hardware import GIB, free_host_bytes
from hocket.runtime.protocol.worker_messages import Copies
from hocket.workers.staging import upload


def check_host_cache_fits(bytes_per_rank: int, num_ranks: int) -> None:
    """Checks for all the ranks on this host at once, so it must run before any of them has allocated its cache."""
    needed = bytes_per_rank * num_ranks
    free = free_host_bytes()
    if needed > free:
        raise ConfigError(
            f"The host cache needs {needed / GIB:.1f} GiB on this host, and only {free / GIB:.1f} GiB are free. "
            "Lower --host-cache-gib, which counts for each rank."
        )


def _pin(x: Tensor, owner: object) -> None:
    """Pins `x` while `owner` lives. It does so in place, as torch rounds pinned allocations up to a power of two."""
    cuda = torch.cuda.cudart()
    error = int(cuda.cudaHostRegister(x.data_ptr(), x.nbytes, 0))
    if error:
        raise ConfigError(f"The host cache cannot be pinned (CUDA error {error}). Lower --host-cache-gib.")
    unpin = weakref.finalize(owner, lambda: cuda.cudaHostUnregister(x.data_ptr()))
    unpin.atexit = False


class HostCache:
    def __init__(self, tensors: list[Tensor], num_host_pages: int, copy_pages: Callable[..., None]) -> None:
        """`tensors` are the KV cache on the device, each [buffers, pages, ...]."""
        self._device = tensors[0].device
        self._copy_pages = copy_pages
        # Both sides are [pages, buffers, int32 words], whatever the cache's format is.
        self._on_device = [x.flatten(2).view(torch.int32).transpose(0, 1) for x in tensors]
        self._on_host = [torch.empty(num_host_pages, *x.shape[1:], dtype=x.dtype) for x in self._on_device]
        self._stream: torch.cuda.Stream | None = None
        self._is_copying = False
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(priority=-1)
            for x in self._on_host:
                _pin(x, self)
            # Page -1 is padding, so these copies only compile the kernels.
            self.begin_step(Copies(saves=[(-1, -1)], loads=[(-1, -1)], awaited=True))

    def begin_step(self, copies: Copies | None) -> None:
        """Makes the step wait for the copies of the step before it, and starts its own."""
        self._wait()
        if not copies:
            return
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
            self._copy(self._on_host, self._on_device, [(host_page, page) for page, host_page in copies.saves])
            self._copy(self._on_device, self._on_host, copies.loads)
        self._is_copying = True
        if copies.awaited:
            self._wait()

    def _copy(self, targets: list[Tensor], sources: list[Tensor], pairs: list[tuple[int, int]]) -> None:
        """Each pair is a target page and a source page."""
        if not pairs:
            return
        target_pages = upload([target for target, _ in pairs], np.int32, self._device)
        source_pages = upload([source for _, source in pairs], np.int32, self._device)
        for target, source in zip(targets, sources, strict=True):
            self._copy_pages(target, source, target_pages, source_pages)

    def _wait(self) -> None:
        if self._is_copying and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._is_copying = False
