"""The paged cache's layout, and how a step's tokens find their place in it."""

from typing import NamedTuple

from torch import Tensor


class Cache(NamedTuple):
    """One layer's keys and values, each [pages, kv heads, page size, head size]. Unwritten slots may hold NaN."""

    keys: Tensor
    values: Tensor


class Tokens(NamedTuple):
    """A step's tokens, with those of one request side by side. All int32."""

    rows: Tensor  # [tokens]: the request's row, or -1 for padding
    positions: Tensor  # [tokens]
    page_table: Tensor  # [rows, most pages of a request]
