"""The weights of a multi-head latent attention (MLA) layer as its kernels see them, and its RoPE.

A head's key has `nope` channels that come from the latent, and `rope` channels that all heads share. After RoPE, the
two channels of a pair always lie side by side, whichever order the checkpoint uses.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.loads import block_of, load_rows
from hocket.kernels.norm import Norm


class MLASizes(NamedTuple):
    """In the kernels these are HEADS, RANK, NOPE, ROPE and VALUE."""

    num_heads: int
    rank: int  # kv_lora_rank, the size of a latent
    nope_dim: int
    rope_dim: int
    value_dim: int


class MLAWeights(NamedTuple):
    norm: Norm  # for the latent, with a weight of [rank]
    angles: Tensor  # [positions, rope_dim] float32: cosines, then sines
    up: Tensor  # [heads, nope_dim + value_dim, rank], contiguous: kv_b_proj, which makes a latent into keys and values
    value_size: int
    scale: float
    interleaved: bool  # whether RoPE pairs channels 2i and 2i + 1, or else i and i + rope_dim / 2

    @property
    def sizes(self) -> MLASizes:
        num_heads, up_rows, rank = self.up.shape
        return MLASizes(
            num_heads=num_heads,
            rank=rank,
            nope_dim=up_rows - self.value_size,
            rope_dim=self.angles.shape[1],
            value_dim=self.value_size,
        )

    def size_arguments(self) -> dict[str, int]:
        """Returns the sizes as the kernels' keyword arguments."""
        num_heads, rank, nope_dim, rope_dim, value_dim = self.sizes
        return dict(HEADS=num_heads, RANK=rank, NOPE=nope_dim, ROPE=rope_dim, VALUE=value_dim)


@triton.jit
def load_with_rope(
    rows: tensor, live: tensor, angles: tensor, positions: tensor, ROPE: constexpr, INTERLEAVED: constexpr
) -> tensor:
    """Loads ROPE channels from each of the pointers `rows` that is `live`, and applies RoPE to them."""
    HALF: constexpr = ROPE // 2
    pairs = tl.arange(0, block_of(ROPE) // 2)[None, :]
    mask = live & (pairs < HALF)
    cosines = angles + positions * ROPE + pairs
    cos = tl.load(cosines, mask, 0).to(tl.float32)
    sin = tl.load(cosines + HALF, mask, 0).to(tl.float32)
    if INTERLEAVED:
        x = load_rows(rows, live, ROPE)
        a, b = tl.split(tl.reshape(x, (rows.shape[0], pairs.shape[1], 2)))
    else:
        a = tl.load(rows + pairs, mask, 0)
        b = tl.load(rows + HALF + pairs, mask, 0)
    return tl.interleave(a * cos - b * sin, b * cos + a * sin).to(a.dtype)


def turned_torch(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """Applies RoPE to the last axis, as `load_with_rope` does."""
    if interleaved:
        a = x[..., 0::2]
        b = x[..., 1::2]
    else:
        a, b = x.chunk(2, -1)
    cos, sin = angles.chunk(2, -1)
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2).to(x.dtype)
