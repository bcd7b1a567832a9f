"""A rank's cache memory, and each layer's view of it."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hocket.kernels.kv_cache.layout import CODES, Cache
from hocket.runtime.model.cache_layout import CacheFormat, CacheLayout
from hocket.workers.models.decoder import Decoder

_DTYPES = {code: dtype for dtype, code in CODES.items()}


class CacheMemory(NamedTuple):
    layers: dict[int, Cache]
    tensors: list[Tensor]  # each [buffers, pages, ...]. Layers of different tables share a buffer.


def cache_tensors(
    held: CacheFormat, shape: Sequence[int], dtype: torch.dtype, device: torch.device, value_size: int | None = None
) -> list[Tensor | None]:
    """In the order of `Cache`. `shape` ends in the size of a key."""
    *slots, key_size = shape
    sides = (held.keys, key_size), (held.values, value_size or key_size)
    widths = [(size // 4 if code == "int4" else size, _DTYPES.get(code, dtype)) for code, size in sides]
    widths += [(2 * size // held.group if code.startswith("int") else 0, torch.float16) for code, size in sides]
    return [torch.empty(*slots, width, dtype=kind, device=device) if width else None for width, kind in widths]


def allocate_cache(model: Decoder, layout: CacheLayout, pages: int) -> CacheMemory:
    kv_heads, (size, value_size), device = len(model.shard.kv_heads), model.shape.cached_sizes, model.device
    memory = {
        held: cache_tensors(held, (count, pages, kv_heads, layout.page_size, size), model.dtype, device, value_size)
        for held, count in layout.buffers(model.shard.layers).items()
    }
    used, layers = collections.Counter[object](), {}
    for layer in filter(layout.tables.__contains__, model.shard.layers):
        held, table = layout.formats[layer], layout.tables[layer]
        keys, values, key_scales, value_scales = (x if x is None else x[used[held, table]] for x in memory[held])
        assert keys is not None and values is not None
        frame = torch.zeros(2, kv_heads, size, device=device) if held.rotated else None
        layers[layer] = Cache(keys, values, key_scales, value_scales, frame)
        used[held, table] += 1
    return CacheMemory(layers, [x for tensors in memory.values() for x in tensors if x is not None])
