"""Copies from the host to a device that do not make the host wait."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def staged(values: Any, dtype: Any, device: torch.device) -> Tensor:
    """On the host, in memory that `device` can read on its own."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: Any, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


class PinnedUploader:
    """Moves tensors of any size to a GPU through two pinned buffers: one fills from disk while the other uploads."""

    def __init__(self, dtype: torch.dtype, buffer_bytes: int = 64 * 2**20) -> None:
        size = buffer_bytes // dtype.itemsize
        self._buffers = [(torch.empty(size, dtype=dtype, pin_memory=True), torch.cuda.Event()) for _ in range(2)]
        self._size, self._used = size, 0

    def move(self, source: Tensor, out: Tensor) -> None:
        """`out` is contiguous, and has the shape of `source`."""
        if source.numel() > self._size:
            if len(source) == 1:
                return self.move(source[0], out[0])
            step = max(1, self._size // source[0].numel())
            for part, place in zip(source.split(step), out.split(step), strict=True):
                self.move(part, place)
            return
        if self._used + source.numel() > self._size:
            self._buffers[0][1].record()
            self._buffers.reverse()
            self._buffers[0][1].synchronize()
            self._used = 0
        room = self._buffers[0][0][self._used : self._used + source.numel()].view(source.shape)
        out.copy_(room.copy_(source), non_blocking=True)
        self._used += source.numel()
