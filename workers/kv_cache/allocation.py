"""Allocates a rank's KV cache, and gives each layer its view of it."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.kernels.kv_cache.layout import CODES, Cache
from hocket.runtime.model.cache_layout import CacheFormat, CacheLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.workers.models.protocol import GenerativeModel

_DTYPES = {code: dtype for dtype, code in CODES.items()}


class CacheMemory(NamedTuple):
    layers: dict[int, Cache]
    # Each is [buffers, pages, ...]. Layers of different page tables never use the same page, so they share a buffer.
    tensors: list[Tensor]


def cache_tensors(
    cache_format: CacheFormat,
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    value_size: int | None = None,
) -> list[Tensor | None]:
    """Returns the keys, the values, and the scales of each or None. `shape` ends in the size of a key."""
    *leading, key_size = shape
    data: list[Tensor | None] = []
    scales: list[Tensor | None] = []
    for code, size in ((cache_format.keys, key_size), (cache_format.values, value_size or key_size)):
        width = size // 4 if code == "int4" else size  # Four int4 numbers are packed into one int16.
        data.append(torch.empty(*leading, width, dtype=_DTYPES.get(code, dtype), device=device))
        if code.startswith("int"):
            num_scales = 2 * size // cache_format.group  # Each group has a scale and a zero.
            scales.append(torch.empty(*leading, num_scales, dtype=torch.float16, device=device))
        else:
            scales.append(None)
    return data + scales


def allocate_cache(model: GenerativeModel, layout: CacheLayout, num_pages: int) -> CacheMemory:
    return allocate_shard_cache(model.shape, model.shard, model.dtype, model.device, layout, num_pages)


def allocate_shard_cache(
    model_shape: ModelShape, shard: Shard, dtype: torch.dtype, device: torch.device, layout: CacheLayout, num_pages: int
) -> CacheMemory:
    num_kv_heads = len(shard.kv_heads)
    key_size, value_size = model_shape.cached_sizes
    by_format = {}
    for cache_format, num_buffers in layout.buffers(shard.layers).items():
        shape = (num_buffers, num_pages, num_kv_heads, layout.page_size, key_size)
        by_format[cache_format] = cache_tensors(cache_format, shape, dtype, device, value_size)

    layers = {}
    next_buffer = collections.Counter[tuple[CacheFormat, int]]()  # by format and page table
    for layer in shard.layers:
        if layer not in layout.tables:
            continue  # A recurrent layer has no pages.
        cache_format = layout.formats[layer]
        table = layout.tables[layer]
        buffer = next_buffer[cache_format, table]
        next_buffer[cache_format, table] += 1
        keys, values, key_scales, value_scales = (None if x is None else x[buffer] for x in by_format[cache_format])
        assert keys is not None and values is not None
        frame = torch.zeros(2, num_kv_heads, key_size, device=device) if cache_format.rotated else None
        layers[layer] = Cache(keys, values, key_scales, value_scales, frame)
    tensors = [x for of_format in by_format.values() for x in of_format if x is not None]
    return CacheMemory(layers=layers, tensors=tensors)
