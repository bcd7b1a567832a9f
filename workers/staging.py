"""Copies from the host to a device that do not make the host wait."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, dtype: Any, device: torch.device) -> Tensor:
    """Returns the values as a tensor on the host, in memory that `device` can read without the host's help."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: Any, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


class _PinnedBuffer(NamedTuple):
    memory: Tensor
    uploaded: torch.cuda.Event  # It follows the last copy out of `memory`.

    @classmethod
    def allocate(cls, size: int, dtype: torch.dtype) -> "_PinnedBuffer":
        return cls(memory=torch.empty(size, dtype=dtype, pin_memory=True), uploaded=torch.cuda.Event())


class PinnedUploader:
    """Moves tensors of any size to a GPU through two pinned buffers: one fills from disk while the other uploads."""

    def __init__(self, dtype: torch.dtype, buffer_bytes: int = 64 * 2**20) -> None:
        self._capacity = buffer_bytes // dtype.itemsize
        self._filling = _PinnedBuffer.allocate(self._capacity, dtype)
        self._uploading = _PinnedBuffer.allocate(self._capacity, dtype)
        self._num_used = 0  # This many elements of the buffer that is being filled are taken.

    def move(self, source: Tensor, out: Tensor) -> None:
        """`out` must be contiguous, and have the shape of `source`."""
        size = source.numel()
        if size > self._capacity:
            self._move_in_chunks(source, out)
            return
        if self._num_used + size > self._capacity:
            self._swap_buffers()
        pinned = self._filling.memory[self._num_used : self._num_used + size].view(source.shape)
        pinned.copy_(source)
        out.copy_(pinned, non_blocking=True)
        self._num_used += size

    def _move_in_chunks(self, source: Tensor, out: Tensor) -> None:
        if len(source) == 1:
            self.move(source[0], out[0])
            return
        rows_at_once = max(1, self._capacity // source[0].numel())
        for source_rows, out_rows in zip(source.split(rows_at_once), out.split(rows_at_once), strict=True):
            self.move(source_rows, out_rows)

    def _swap_buffers(self) -> None:
        self._filling.uploaded.record()
        self._filling, self._uploading = self._uploading, self._filling
        self._filling.uploaded.synchronize()
        self._num_used = 0
