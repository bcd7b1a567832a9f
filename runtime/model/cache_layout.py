"""How each layer holds its keys and values, and which of a request's page tables it finds them through.

A request has a table for each set of layers with one window. The sets are about equally large, so that a page from the
one pool can serve any of them, and a page that falls behind a window can go to a layer without one.
"""

import bisect
import collections
import itertools
from collections.abc import Sequence

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions

MOST_TABLES = 8
_BITS = {"fp8": 8, "int8": 8, "int4": 4}


class CacheFormat(Struct, frozen=True):
    keys: str = "auto"
    values: str = "auto"
    group: int = 0  # channels that share a scale and a zero
    rotated: bool = False

    @property
    def quantized(self) -> bool:
        return self.keys != "auto" or self.values != "auto"

    def head_bytes(self, sizes: tuple[int, int], itemsize: int) -> int:
        """Of one token's key and value."""
        sides = list(zip((self.keys, self.values), sizes, strict=True))
        scales = sum(4 * size // self.group for code, size in sides if code.startswith("int"))
        return scales + sum(size * _BITS.get(code, 8 * itemsize) // 8 for code, size in sides)


class CacheLayout(Struct, frozen=True):
    formats: dict[int, CacheFormat]  # by layer, for those that have pages
    tables: dict[int, int]  # likewise
    windows: tuple[int | None, ...]  # by table, those without one first
    page_size: int
    step_tokens: int

    @property
    def rotated(self) -> bool:
        return any(held.rotated for held in self.formats.values())

    def buffers(self, layers: Sequence[int]) -> collections.Counter[CacheFormat]:
        """How many layers of each format a page has room for, on a rank that runs these."""
        most = collections.Counter[CacheFormat]()
        kinds = collections.Counter((self.tables[i], self.formats[i]) for i in layers if i in self.tables)
        for (_, held), count in kinds.items():
            most[held] = max(most[held], count)
        return most

    def token_bytes(self, layers: Sequence[int], kv_heads: int, sizes: tuple[int, int], itemsize: int) -> int:
        """For a token that all tables hold."""
        each = (count * held.head_bytes(sizes, itemsize) for held, count in self.buffers(layers).items())
        return len(self.windows) * kv_heads * sum(each)

    def number_bytes(self, sizes: tuple[int, int], itemsize: int) -> float:
        return sum(held.head_bytes(sizes, itemsize) for held in self.formats.values()) / sum(sizes) / len(self.formats)

    def held_tokens(self, length: float) -> float:
        """What a request of that length takes of the cache while it decodes."""
        held = [min(length, window + self.page_size) if window else length for window in self.windows]
        return sum(held) / len(held)

    def longest(self, cache_tokens: int, limit: int) -> int:
        """The longest request, up to `limit`, that fits with a step's worth of tokens beyond each window."""
        size, spans = self.page_size, [window_pages(w, self.step_tokens, self.page_size) for w in self.windows]

        def pages(length: int) -> int:
            return sum(min(-(-length // size), span or length) for span in spans)

        in_whole_pages = bisect.bisect_right(range(1, limit + 1), cache_tokens // size * len(spans), key=pages)
        return max(min(limit, cache_tokens), in_whole_pages)


def window_pages(window: int | None, step_tokens: int, page_size: int) -> int | None:
    """The most that a step can touch in one table."""
    return window and -(-(window - 1 + step_tokens) // page_size) + 1


def cache_layout(shape: ModelShape, options: EngineOptions) -> CacheLayout:
    if shape.pooler:
        return CacheLayout({}, {}, (), options.page_size, options.max_num_batched_tokens)
    paged, formats = [i for i in range(shape.layers) if i not in shape.recurrent_layers], _formats(shape, options)
    tables, windows = _tables([shape.windows[i] for i in paged])
    by_layer = {i: formats[i] for i in paged}, dict(zip(paged, tables, strict=True))
    return CacheLayout(*by_layer, windows, options.page_size, options.max_num_batched_tokens)


def context_length(shape: ModelShape, options: EngineOptions) -> int:
    """The most tokens of a request, unless the memory turns out to hold fewer."""
    wanted, layout, tokens = options.max_model_len, cache_layout(shape, options), options.kv_cache_tokens
    longest = wanted or shape.usual_length
    if shape.pooler:
        if wanted and wanted > layout.step_tokens:
            raise ConfigError("A text is encoded in one step. Raise --max-num-batched-tokens to --max-model-len.")
        return min(longest, layout.step_tokens)
    if tokens:
        longest = layout.longest(tokens, longest)
    if wanted and longest < wanted:
        raise ConfigError(
            f"A cache of {tokens} tokens is too small for max_model_len. "
            "Raise --kv-cache-tokens, or lower --max-model-len."
        )
    return longest


def _formats(shape: ModelShape, options: EngineOptions) -> tuple[CacheFormat, ...]:
    name = options.kv_cache_dtype
    keys, values = ("int8", "int4") if name == "k8v4" else (name, name)
    keys, values = options.key_cache_dtype or keys, options.value_cache_dtype or values
    size, rotated = shape.cached_sizes[0], options.rotate_keys and keys != "auto" and not shape.latent
    if shape.latent:  # The second side, which is small and turns, stays as it is.
        if keys != values or keys == "int4" or (keys != "auto" and size not in (64, 128, 256, 512)):
            raise ConfigError(
                "Latent attention caches one vector for keys and values, which may be fp8 or int8 if it has 64, 128, "
                f"256 or 512 channels. This model's has {size}. Use one of those as --kv-cache-dtype, or drop it."
            )
        values = "auto"
    elif (keys, values) != ("auto", "auto") and shape.head_dim not in (64, 128, 256):
        raise ConfigError(
            f"A quantized cache needs heads of 64, 128 or 256 channels, and this model's have {shape.head_dim}. "
            "Drop --kv-cache-dtype, --key-cache-dtype and --value-cache-dtype."
        )
    if outside := [layer for layer in options.eight_bit_layers if not -shape.layers <= layer < shape.layers]:
        raise ConfigError(f"--kv-cache-8bit-layers names layer {outside[0]}, and the last is {shape.layers - 1}.")
    group = min(options.kv_cache_group_size, size)
    usual = CacheFormat(keys, values, group, rotated)
    finer = CacheFormat(keys.replace("4", "8"), values.replace("4", "8"), group, rotated)
    sensitive = {layer % shape.layers for layer in options.eight_bit_layers}
    return tuple(finer if layer in sensitive else usual for layer in range(shape.layers))


def _tables(windows: Sequence[int | None]) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """Layers of one window take turns among its tables, which spreads each table evenly over a pipeline's stages."""
    counts = collections.Counter(sorted(windows, key=lambda window: window or 0))

    def cost(size: int) -> tuple[bool, int, int]:
        tables = sum(-(-count // size) for count in counts.values())
        return tables > max(MOST_TABLES, len(counts)), tables * size, tables

    size = min(range(1, len(windows) + 1), key=cost)
    kinds = [window for window, count in counts.items() for _ in range(-(-count // size))]
    turns = {window: itertools.cycle([i for i, kind in enumerate(kinds) if kind == window]) for window in counts}
    return tuple(next(turns[window]) for window in windows), tuple(kinds)
