"""Keeps evicted pages in pinned memory, and moves them on a stream of their own."""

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


def check_host_cache_fits(size: int, ranks: int) -> None:
    """For that many ranks on this host, before any has taken its part."""
    if size * ranks > (free := free_host_bytes()):
        raise ConfigError(
            f"The host cache needs {size * ranks / GIB:.1f} GiB on this host, and only {free / GIB:.1f} GiB are free. "
            "Lower --host-cache-gib, which counts for each rank."
        )


def _pin(x: Tensor, owner: object) -> None:
    """In place, because torch rounds its own pinned allocations up to a power of two."""
    cuda = torch.cuda.cudart()
    if error := int(cuda.cudaHostRegister(x.data_ptr(), x.nbytes, 0)):
        raise ConfigError(f"The host cache cannot be pinned (CUDA error {error}). Lower --host-cache-gib.")
    weakref.finalize(owner, lambda: cuda.cudaHostUnregister(x.data_ptr())).atexit = False


class HostCache:
    def __init__(self, tensors: list[Tensor], slots: int, copy_pages: Callable[..., None]) -> None:
        """`tensors` are [buffers, pages, ...]."""
        self._device, self._copy_pages = tensors[0].device, copy_pages
        self._pages = [x.flatten(2).view(torch.int32).transpose(0, 1) for x in tensors]
        self._slots = [torch.empty(slots, *x.shape[1:], dtype=x.dtype) for x in self._pages]
        self._stream, self._unfinished = None, False
        if self._device.type == "cuda":
            self._stream = torch.cuda.Stream(priority=-1)
            for x in self._slots:
                _pin(x, self)
            self.begin_step(Copies([(-1, -1)], [(-1, -1)], True))  # compiles the kernels

    def begin_step(self, copies: Copies | None) -> None:
        self._wait()
        if copies:
            if self._stream:
                self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream) if self._stream else contextlib.nullcontext():
                self._copy(self._slots, self._pages, [(slot, page) for page, slot in copies.saves])
                self._copy(self._pages, self._slots, copies.loads)
            self._unfinished = True
            if copies.awaited:
                self._wait()

    def _copy(self, outs: list[Tensor], sources: list[Tensor], pairs: list[tuple[int, int]]) -> None:
        if pairs:
            to, at = (upload(numbers, np.int32, self._device) for numbers in zip(*pairs, strict=True))
            for out, source in zip(outs, sources, strict=True):
                self._copy_pages(out, source, to, at)

    def _wait(self) -> None:
        if self._unfinished and self._stream:
            torch.cuda.current_stream().wait_stream(self._stream)
        self._unfinished = False
