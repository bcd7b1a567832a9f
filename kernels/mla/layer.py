"""A layer of latent attention as its kernels see it, and its rotary positions.

Turned channels lie in pairs, side by side, wherever they came from.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.norm import Norm


class MLAWeights(NamedTuple):
    norm: Norm  # of the latent, [rank]
    angles: Tensor  # [positions, rope size] float32: cosines, then sines
    up: Tensor  # [heads, nope size + value size, rank], contiguous: what makes a latent into keys, and into values
    value_size: int
    scale: float
    interleaved: bool  # whether channels 2i and 2i + 1 turn together, or else i and i + rope size / 2

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """Heads, rank, nope size, rope size and value size."""
        heads, both, rank = self.up.shape
        return heads, rank, both - self.value_size, self.angles.shape[1], self.value_size


@triton.jit
def load_turned(
    rows: tensor, live: tensor, angles: tensor, positions: tensor, ROPE: constexpr, INTERLEAVED: constexpr
) -> tensor:
    HALF: constexpr = ROPE // 2
    i = tl.arange(0, block_of(ROPE) // 2)[None, :]
    held, angles = live & (i < HALF), angles + positions * ROPE + i
    cos, sin = tl.load(angles, held, 0).to(tl.float32), tl.load(angles + HALF, held, 0).to(tl.float32)
    if INTERLEAVED:
        a, b = tl.split(tl.reshape(load_rows(rows, live, ROPE), (rows.shape[0], i.shape[1], 2)))
    else:
        a, b = tl.load(rows + i, held, 0), tl.load(rows + HALF + i, held, 0)
    return tl.interleave(a * cos - b * sin, b * cos + a * sin).to(a.dtype)


def turned_torch(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    (a, b), (cos, sin) = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1), angles.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)
