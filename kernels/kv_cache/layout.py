"""The paged cache's layout, and how a step's tokens find their place in it."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl  # noqa: F401 (the interpreter wants it in reach of a kernel)
from torch import Tensor
from triton.language import constexpr, tensor

CODES = {torch.float8_e4m3fn: "fp8", torch.uint8: "int8", torch.int16: "int4"}  # by the dtype that holds them


class Cache(NamedTuple):
    """One layer's keys and values, each [pages, kv heads, page size, head size]. Unwritten slots may hold NaN.

    Four int4 codes share a word, lowest first. An integer code stands for `code * scale + low`.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None  # [pages, kv heads, page size, 2 * groups] float16: each one's scale and low
    value_scales: Tensor | None = None
    # [2, kv heads, head size] float32: the mean that keys lose, and the normal of the mirror in which they and the
    # queries are then reflected, before they rotate
    frame: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        pages, kv_heads, page_size, width = self.keys.shape
        return pages, kv_heads, page_size, width * (4 if self.keys.dtype == torch.int16 else 1)

    @property
    def sides(self) -> tuple[tuple[Tensor, Tensor | None], ...]:
        return (self.keys, self.key_scales), (self.values, self.value_scales)

    @property
    def quantized(self) -> bool:
        return self.keys.dtype in CODES or self.values.dtype in CODES

    def arguments(self) -> tuple[object, ...]:
        """For a kernel: keys, values and their scales, then both codes and the size of a group."""
        words = (data.view(torch.int16) if data.dtype in CODES else data for data, _ in self.sides)
        pairs = [None if scales is None else scales.view(torch.int32) for _, scales in self.sides]
        groups = max(1 if each is None else each.shape[3] for each in pairs)
        return *words, *pairs, CODES.get(self.keys.dtype), CODES.get(self.values.dtype), self.shape[3] // groups


class Tokens(NamedTuple):
    """A step's tokens, with those of one request side by side. All int32."""

    slots: Tensor  # [tokens]: the request's row, or -1 for padding
    positions: Tensor  # [tokens]
    page_table: Tensor  # [rows, most pages of a request]


def run_of(cache: Tensor) -> int | None:
    """Other engines' caches come as views, [pages, page size, kv heads, size]. One with a fifth dimension has its
    channels cut into runs of that length, and each head of a page lies as [runs, page size, run]."""
    return cache.shape[4] if cache.ndim == 5 else None


@triton.jit
def channels_of(d: tensor, PAGE: constexpr, RUN: constexpr) -> tensor:
    if RUN is not None:
        d = d // RUN * (PAGE * RUN) + d % RUN
    return d
