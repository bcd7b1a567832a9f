"""How each layer holds its keys and values, and which of a request's page tables it finds them through.

A request has a page table for each set of layers with one window. The sets are about equally large. So a page from the
one pool can serve any of them, and a page that falls behind a window can go to a layer without one.
"""

import bisect
import collections
import itertools
import math
from collections.abc import Sequence

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions

MOST_TABLES = 8
_CODE_BITS = {"fp8": 8, "int8": 8, "int4": 4}
_GROUP_BYTES = 4  # Each group of integer codes has a scale and a zero, both in float16.


class CacheFormat(Struct, frozen=True):
    keys: str = "auto"  # The code of the keys. "auto" is the model's dtype.
    values: str = "auto"
    group: int = 0  # The channels that share a scale and a zero.
    rotated: bool = False  # Whether keys are rotated before they are quantized.

    @property
    def quantized(self) -> bool:
        return self.keys != "auto" or self.values != "auto"

    def head_bytes(self, sizes: tuple[int, int], itemsize: int) -> int:
        """The bytes of one token's key and value in one KV head. `sizes` has the channels of each."""
        total = 0
        for code, size in zip((self.keys, self.values), sizes, strict=True):
            total += size * _CODE_BITS.get(code, 8 * itemsize) // 8
            if code.startswith("int"):
                total += _GROUP_BYTES * size // self.group
        return total


class CacheLayout(Struct, frozen=True):
    formats: dict[int, CacheFormat]  # The format of each layer that has pages.
    tables: dict[int, int]  # The page table of each such layer.
    windows: tuple[int | None, ...]  # The window of each page table. Tables without a window come first.
    page_size: int
    step_tokens: int

    @property
    def rotated(self) -> bool:
        return any(cache_format.rotated for cache_format in self.formats.values())

    def buffers(self, layers: Sequence[int]) -> collections.Counter[CacheFormat]:
        """How many layers of each format a page has room for, on a rank that runs these layers."""
        paged = [layer for layer in layers if layer in self.tables]
        in_each_table = collections.Counter((self.tables[layer], self.formats[layer]) for layer in paged)
        buffers = collections.Counter[CacheFormat]()
        for (_, cache_format), count in in_each_table.items():
            buffers[cache_format] = max(buffers[cache_format], count)
        return buffers

    def token_bytes(self, layers: Sequence[int], kv_heads: int, sizes: tuple[int, int], itemsize: int) -> int:
        """The bytes on one rank of a token that all page tables hold."""
        buffers = self.buffers(layers).items()
        head_bytes = sum(count * cache_format.head_bytes(sizes, itemsize) for cache_format, count in buffers)
        return len(self.windows) * kv_heads * head_bytes

    def number_bytes(self, sizes: tuple[int, int], itemsize: int) -> float:
        """The average size of one cached number, with its share of the scales."""
        all_layers = sum(cache_format.head_bytes(sizes, itemsize) for cache_format in self.formats.values())
        return all_layers / sum(sizes) / len(self.formats)

    def held_tokens(self, length: float) -> float:
        """How many tokens of the cache a request of that length takes while it decodes."""
        in_each_table = [min(length, window + self.page_size) if window else length for window in self.windows]
        return sum(in_each_table) / len(in_each_table)

    def longest(self, cache_tokens: int, limit: int) -> int:
        """The longest request, up to `limit`, that fits with a step's worth of tokens beyond each window."""
        page_limits = [window_pages(window, self.step_tokens, self.page_size) for window in self.windows]

        def pages_needed(length: int) -> int:
            pages = math.ceil(length / self.page_size)
            return sum(min(pages, page_limit or pages) for page_limit in page_limits)

        pool_pages = cache_tokens // self.page_size * len(self.windows)
        in_whole_pages = bisect.bisect_right(range(1, limit + 1), pool_pages, key=pages_needed)
        return max(min(limit, cache_tokens), in_whole_pages)


def window_pages(window: int | None, step_tokens: int, page_size: int) -> int | None:
    """The most pages that one step can touch in a page table with that window."""
    if not window:
        return None
    return math.ceil((window - 1 + step_tokens) / page_size) + 1


def cache_layout(shape: ModelShape, options: EngineOptions) -> CacheLayout:
    formats: dict[int, CacheFormat] = {}
    tables: dict[int, int] = {}
    table_windows: tuple[int | None, ...] = ()
    if shape.kind.has_kv_cache:
        layer_windows = {layer: pages.window for layer, pages in shape.paged_layers().items()}
        formats = _formats(shape, list(layer_windows), options)
        table_windows = _table_windows(list(layer_windows.values()))
        tables = _assign_tables(layer_windows, table_windows)
    return CacheLayout(
        formats=formats,
        tables=tables,
        windows=table_windows,
        page_size=options.page_size,
        step_tokens=options.max_num_batched_tokens,
    )


def context_length(shape: ModelShape, options: EngineOptions) -> int:
    """The most tokens of a request, unless the memory turns out to hold fewer."""
    layout = cache_layout(shape, options)
    wanted = options.max_model_len
    longest = wanted or shape.usual_length
    if not shape.kind.has_kv_cache:
        if wanted and wanted > layout.step_tokens:
            raise ConfigError("A text is encoded in one step. Raise --max-num-batched-tokens to --max-model-len.")
        return min(longest, layout.step_tokens)
    if options.kv_cache_tokens:
        longest = layout.longest(options.kv_cache_tokens, longest)
    if wanted and longest < wanted:
        raise ConfigError(
            f"A cache of {options.kv_cache_tokens} tokens is too small for max_model_len. "
            "Raise --kv-cache-tokens, or lower --max-model-len."
        )
    return longest


def _formats(shape: ModelShape, layers: list[int], options: EngineOptions) -> dict[int, CacheFormat]:
    pages = shape.pages
    keys: str = options.kv_cache_dtype
    values: str = options.kv_cache_dtype
    if options.kv_cache_dtype == "k8v4":
        keys = "int8"
        values = "int4"
    keys, values = pages.cache_codes(options.key_cache_dtype or keys, options.value_cache_dtype or values)
    group = min(options.kv_cache_group_size, pages.cached_sizes[0])
    rotated = options.rotate_keys and keys != "auto" and pages.supports_key_rotation
    usual = CacheFormat(keys=keys, values=values, group=group, rotated=rotated)
    eight_bit = CacheFormat(keys=keys.replace("4", "8"), values=values.replace("4", "8"), group=group, rotated=rotated)

    for layer in options.eight_bit_layers:
        if not -shape.layers <= layer < shape.layers:
            raise ConfigError(f"--kv-cache-8bit-layers names layer {layer}, and the last is {shape.layers - 1}.")
    eight_bit_layers = {layer % shape.layers for layer in options.eight_bit_layers}
    return {layer: eight_bit if layer in eight_bit_layers else usual for layer in layers}


def _table_windows(layer_windows: Sequence[int | None]) -> tuple[int | None, ...]:
    """Chooses how many page tables each window gets, and returns the window of each table."""
    layer_counts = collections.Counter(sorted(layer_windows, key=lambda window: window or 0))

    def cost(layers_per_table: int) -> tuple[bool, int, int]:
        """First keep within the limit on tables, then waste the least room in a page, then have the fewest tables."""
        tables = sum(math.ceil(count / layers_per_table) for count in layer_counts.values())
        too_many = tables > max(MOST_TABLES, len(layer_counts))
        return too_many, tables * layers_per_table, tables

    best = min(range(1, len(layer_windows) + 1), key=cost)
    return tuple(window for window, count in layer_counts.items() for _ in range(math.ceil(count / best)))


def _assign_tables(layer_windows: dict[int, int | None], table_windows: Sequence[int | None]) -> dict[int, int]:
    """Deals the layers of a window out among its tables, which spreads each table evenly over the pipeline stages."""
    tables_by_window = collections.defaultdict(list)
    for table, window in enumerate(table_windows):
        tables_by_window[window].append(table)
    next_table = {window: itertools.cycle(tables) for window, tables in tables_by_window.items()}
    return {layer: next(next_table[window]) for layer, window in layer_windows.items()}
