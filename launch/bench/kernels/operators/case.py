"""One operator on one large input, beside what a user of torch alone would write."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    """Both functions can be captured in a CUDA graph, and they return the same: a tensor, or a tuple of them."""

    operator: str  # its name in hocket.ops
    workload: str
    ours: Callable[[], Any]
    torchs: Callable[[], Any]
    moved: float  # the fewest bytes to read and write
    operations: float = 0  # the fewest on tensor cores, counted as if in 16 bits
    library: str | None = None  # that the operator calls for this input
    tolerance: float = 0.02  # of the results' difference, relative to their norm


class Inputs(NamedTuple):
    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, scale)
