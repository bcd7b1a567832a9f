"""One operator on one large input, beside what a user of torch alone would write."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Case(NamedTuple):
    """Both functions can be captured in a CUDA graph, and they return the same: a tensor, or a tuple of them."""

    operator: str  # The operator's name in hocket.ops.
    workload: str
    ours: Callable[[], Any]
    baseline: Callable[[], Any]  # This computes the same with torch alone.
    num_bytes: float  # The fewest bytes that must be read and written.
    flops: float = 0  # The fewest operations on tensor cores. One in 8 bits counts as half.
    library: str | None = None  # The library that the operator calls for this input, if any.
    tolerance: float = 0.02  # The limit on the norm of the results' difference, relative to the baseline's norm.


class Inputs(NamedTuple):
    """Makes the cases' random inputs."""

    device: torch.device
    dtype: torch.dtype = torch.bfloat16

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device).normal_(0, scale)
