"""The layout of the paged KV cache, and how a step's tokens find their place in it.

A request's slot is its row of the page table. A cache slot is the room for one token in a page.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl  # noqa: F401 (the interpreter wants it in reach of a kernel)
from torch import Tensor
from triton.language import constexpr, tensor

# The quantized formats of the cache, by the dtype of the tensor that holds their codes.
CODES = {torch.float8_e4m3fn: "fp8", torch.uint8: "int8", torch.int16: "int4"}


def kernel_view(data: Tensor) -> Tensor:
    """Returns keys or values as the kernels address them. Quantized codes go in words of 16 bits."""
    return data.view(torch.int16) if data.dtype in CODES else data


def _scale_pairs(scales: Tensor | None) -> Tensor | None:
    """Views each float16 scale and the `low` beside it as one int32, so that one load fetches both."""
    return None if scales is None else scales.view(torch.int32)


class Cache(NamedTuple):
    """One layer's keys and values, each [pages, kv heads, page size, head_dim]. Unwritten cache slots may hold NaN.

    Four int4 codes share a word, lowest first. An integer code stands for `code * scale + low`.
    """

    keys: Tensor
    values: Tensor
    # [pages, kv heads, page size, 2 * groups] float16: the scale and the low of each group of channels.
    key_scales: Tensor | None = None
    value_scales: Tensor | None = None
    # [2, kv heads, head_dim] float32, for a cache whose keys are rotated before they are quantized. It holds the mean
    # that is subtracted from the keys, and the normal of the Householder reflection that keys and queries then undergo.
    frame: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The number of pages, the number of KV heads, the page size and head_dim."""
        num_pages, kv_heads, page_size, width = self.keys.shape
        channels_per_element = 4 if self.keys.dtype == torch.int16 else 1
        return num_pages, kv_heads, page_size, width * channels_per_element

    @property
    def sides(self) -> tuple[tuple[Tensor, Tensor | None], ...]:
        """The keys with their scales, and the values with theirs."""
        return (self.keys, self.key_scales), (self.values, self.value_scales)

    @property
    def quantized(self) -> bool:
        return self.keys.dtype in CODES or self.values.dtype in CODES

    def kernel_arguments(self) -> dict[str, Any]:
        """Returns the keyword arguments by which a kernel takes the cache.

        KEYS and VALUES name each side's format, or are None if it is not quantized. SPAN channels share a scale.
        """
        key_scales = _scale_pairs(self.key_scales)
        value_scales = _scale_pairs(self.value_scales)
        num_groups = max(1 if pairs is None else pairs.shape[3] for pairs in (key_scales, value_scales))
        return dict(
            keys=kernel_view(self.keys),
            values=kernel_view(self.values),
            key_scales=key_scales,
            value_scales=value_scales,
            KEYS=CODES.get(self.keys.dtype),
            VALUES=CODES.get(self.values.dtype),
            SPAN=self.shape[3] // num_groups,
        )


class Tokens(NamedTuple):
    """A step's tokens, with those of one request side by side. All three tensors are int32."""

    slots: Tensor  # [tokens]: the slot of the token's request, or -1 for padding
    positions: Tensor  # [tokens]
    page_table: Tensor  # [slots, most pages of a request]


def channel_run(cache: Tensor) -> int | None:
    """Returns how many channels lie together in another engine's cache, or None if they all do.

    Such caches come as views, [pages, page size, kv heads, head_dim]. One with a fifth dimension has its channels cut
    into runs of that length, and each head of a page lies in memory as [runs, page size, run].
    """
    return cache.shape[4] if cache.ndim == 5 else None


@triton.jit
def channel_offsets(dims: tensor, PAGE_SIZE: constexpr, RUN: constexpr) -> tensor:
    """Returns how far each of the channels `dims` lies from a token's first channel. RUN is from `channel_run`."""
    if RUN is not None:
        dims = dims // RUN * (PAGE_SIZE * RUN) + dims % RUN
    return dims
