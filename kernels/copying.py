"""One kernel that fills, copies between any two layouts and dtypes, and gathers or scatters pages."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

_INTEGER_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes
_TILE_BYTES = 8192
HOST_PROGRAMS = 64  # So many programs keep a PCIe link busy, and leave the GPU to other work.


@triton.jit
def _convert(x: tensor, FROM: constexpr, TO: constexpr, DTYPE: constexpr) -> tensor:
    """Converts between dtypes as torch does. bfloat16 travels as int16, because the interpreter rounds it wrongly."""
    if FROM == "bfloat16":
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if TO == "bool":
        x = x != 0
    elif TO == "bfloat16":
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        is_nan = (bits & 0x7FFFFFFF) > 0x7F800000
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16  # to the nearest, with ties to even
        x = tl.where(is_nan, 0x7FC0, rounded)
    elif TO == "float16":
        x = x.to(tl.float32)
    return x.to(DTYPE)


@triton.jit
def _move_tile(
    out: tensor, source: tensor, source_offsets: tensor, fill_bits: tensor, mask: tensor, FROM: constexpr, TO: constexpr
) -> None:
    DTYPE: constexpr = out.dtype.element_ty
    if source is None:
        values = fill_bits.to(DTYPE)
    else:
        values = _convert(tl.load(source + source_offsets, mask), FROM, TO, DTYPE)
    tl.store(out, values, mask)


@triton.jit
def _side_start(
    offset: tensor, pages: tensor, page_index: tensor, page_stride: tensor, least: tensor, most: tensor
) -> tl.tuple:
    """Returns where one side of the copy starts, in elements, and whether it stays within its memory."""
    start = page_index * page_stride
    in_bounds = True
    if pages is not None:
        page = tl.load(pages + page_index).to(tl.int64)
        start = page * page_stride
        in_bounds = (page >= least) & (page <= most)
    if offset is not None:
        start = tl.load(offset).to(tl.int64)
        in_bounds = (start >= least) & (start <= most)
    return start, in_bounds


@triton.jit(do_not_specialize=["fill_bits", "num_tiles", "out_least", "out_most", "source_least", "source_most"])
def _copy(
    # The fields of the two `_Side`s. Without a source, `out` is filled.
    out: tensor, out_offset: tensor, out_pages: tensor, out_page_stride: tensor, out_least: tensor, out_most: tensor,
    source: tensor, source_offset: tensor, source_pages: tensor, source_page_stride: tensor,
    source_least: tensor, source_most: tensor, fill_bits: tensor,
    # The axes, from `_axes`.
    sizes: tl.tuple, out_strides: tl.tuple, source_strides: tl.tuple,
    num_tiles: tensor, BM: constexpr, BN: constexpr,
    # The names of the two dtypes, or None if they are the same.
    FROM: constexpr, TO: constexpr,
) -> None:  # fmt: skip
    """One program: tiles of BN by BM along the first two axes. Pages are the axis after the last."""
    tiles_across = tl.cdiv(sizes[0], BN)
    tiles_down = tl.cdiv(sizes[1], BM)
    for tile in range(tl.program_id(0).to(tl.int64), num_tiles, tl.num_programs(0)):
        columns = tile % tiles_across * BN + tl.arange(0, BN)[None, :]
        rows = tile // tiles_across % tiles_down * BM + tl.arange(0, BM)[:, None]
        writes = columns * out_strides[0] + rows * out_strides[1]
        reads = columns * source_strides[0] + rows * source_strides[1]
        outer = tile // tiles_across // tiles_down
        for axis in tl.static_range(2, len(sizes)):
            index = outer % sizes[axis]
            outer = outer // sizes[axis]
            writes += index * out_strides[axis]
            reads += index * source_strides[axis]

        # What is left of `outer` counts the pages.
        out_start, writable = _side_start(out_offset, out_pages, outer, out_page_stride, out_least, out_most)
        source_start, readable = _side_start(
            source_offset, source_pages, outer, source_page_stride, source_least, source_most
        )
        if writable & readable:
            # Vectorized accesses need full rows, and starts that the compiler knows to be aligned.
            full_rows = tile % tiles_across < sizes[0] // BN
            aligned = (out_start | source_start) % 16 == 0
            if full_rows & aligned:
                targets = out + (out_start // 16 * 16 + writes)
                _move_tile(targets, source, source_start // 16 * 16 + reads, fill_bits, rows < sizes[1], FROM, TO)
            else:
                targets = out + (out_start + writes)
                mask = (rows < sizes[1]) & (columns < sizes[0])
                _move_tile(targets, source, source_start + reads, fill_bits, mask, FROM, TO)


class _Side(NamedTuple):
    """The destination or the source of a copy."""

    data: Tensor  # without the axis of pages
    offset: Tensor | None = None
    pages: Tensor | None = None
    page_stride: int = 0
    # The bounds of the offset, or of a page's number.
    least: int = 0
    most: int = 0


class _Axis(NamedTuple):
    size: int
    out_stride: int
    source_stride: int


def _axes(out: Tensor, source: Tensor) -> list[_Axis]:
    """Returns at least two axes, with contiguous ones joined. The densest of `out` is first, then `source`'s."""
    given = map(_Axis, out.shape, out.stride(), source.stride())
    axes: list[_Axis] = []
    for axis in sorted(given, key=lambda axis: axis.out_stride):
        if axes and _continues(axes[-1], axis):
            axes[-1] = axes[-1]._replace(size=axes[-1].size * axis.size)
        elif axis.size > 1:
            axes.append(axis)
    axes[1:] = sorted(axes[1:], key=lambda axis: axis.source_stride or math.inf)
    while len(axes) < 2:
        axes.append(_Axis(size=1, out_stride=0, source_stride=0))
    return axes


def _continues(inner: _Axis, outer: _Axis) -> bool:
    return outer.out_stride == inner.size * inner.out_stride and outer.source_stride == inner.size * inner.source_stride


def _kernel_view(x: Tensor, converting: bool) -> Tensor:
    """Views `x` as integers, unless the kernel has to convert it and can do so in its own dtype."""
    if converting and x.dtype not in (torch.bool, torch.bfloat16):
        return x
    return x.view(_INTEGER_DTYPES[x.itemsize])


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _launch(out: _Side, source: _Side | None, num_pages: int = 1, fill_bits: int = 0) -> None:
    read = source or out  # A fill passes the sizes of `out` for both sides.
    sizes, out_strides, source_strides = zip(*_axes(out.data, read.data), strict=True)
    converting = out.data.dtype != read.data.dtype

    tile_elements = min(4096, _TILE_BYTES // max(out.data.itemsize, read.data.itemsize))
    most_columns = triton.next_power_of_2(sizes[0])
    most_rows = triton.next_power_of_2(sizes[1])
    transposing = 0 < source_strides[1] < source_strides[0]
    least_rows = min(64, most_rows) if transposing else 1  # A transposing tile must be wide in both directions.
    block_columns = min(most_columns, tile_elements // least_rows)
    block_rows = min(tile_elements // block_columns, most_rows)
    tiles_per_matrix = triton.cdiv(sizes[0], block_columns) * triton.cdiv(sizes[1], block_rows)
    num_tiles = tiles_per_matrix * math.prod(sizes[2:]) * num_pages
    most_programs = HOST_PROGRAMS if out.data.is_cpu or read.data.is_cpu else 2**31 - 1

    _copy[(min(num_tiles, most_programs),)](
        out=_kernel_view(out.data, converting), out_offset=out.offset,
        out_pages=out.pages, out_page_stride=out.page_stride, out_least=out.least, out_most=out.most,
        source=None if source is None else _kernel_view(source.data, converting), source_offset=read.offset,
        source_pages=read.pages, source_page_stride=read.page_stride, source_least=read.least, source_most=read.most,
        fill_bits=fill_bits, sizes=sizes, out_strides=out_strides, source_strides=source_strides,
        num_tiles=num_tiles, BM=block_rows, BN=block_columns,
        FROM=_dtype_name(read.data) if converting else None, TO=_dtype_name(out.data) if converting else None,
    )  # fmt: skip


def _offset_side(x: Tensor, offset: Tensor | None) -> _Side:
    """Bounds the offset so that `x` stays within its storage."""
    first = int(x.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    storage_elements = x.untyped_storage().nbytes() // x.itemsize
    return _Side(x, offset=offset, least=-first, most=storage_elements - 1 - int(last))


def _paged_side(x: Tensor, pages: Tensor | None) -> _Side:
    return _Side(x[0], pages=pages, page_stride=x.stride(0), least=0, most=len(x) - 1)


def fill(out: Tensor, value: float) -> None:
    if out.numel():
        element = torch.full((), value, dtype=out.dtype, device="cpu")
        bits = int(element.view(_INTEGER_DTYPES[out.itemsize]))
        _launch(_Side(out), None, fill_bits=bits)


def fill_torch(out: Tensor, value: float) -> None:
    out.fill_(value)


def copy(out: Tensor, source: Tensor, out_offset: Tensor | None = None, source_offset: Tensor | None = None) -> None:
    """Copies between tensors of one shape.

    An offset moves its tensor within its storage. If either tensor would leave its storage, nothing is copied.
    """
    if out.numel():
        _launch(_offset_side(out, out_offset), _offset_side(source, source_offset))


def copy_torch(
    out: Tensor, source: Tensor, out_offset: Tensor | None = None, source_offset: Tensor | None = None
) -> None:
    moved = []
    for side in _offset_side(out, out_offset), _offset_side(source, source_offset):
        x = side.data
        shift = 0 if side.offset is None else int(side.offset)
        if not x.numel() or not side.least <= shift <= side.most:
            return
        moved.append(x.as_strided(x.shape, x.stride(), x.storage_offset() + shift))
    moved_out, moved_source = moved
    moved_out.copy_(moved_source)


def copy_pages(out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None) -> None:
    """`out[out_pages] = source[source_pages]`, where None takes all in order. A pair with no such page is skipped."""
    num_pages = len(out if out_pages is None else out_pages)
    if num_pages and out.numel() and source.numel():
        _launch(_paged_side(out, out_pages), _paged_side(source, source_pages), num_pages)


def copy_pages_torch(out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None) -> None:
    written = range(len(out)) if out_pages is None else out_pages.tolist()
    read = range(len(source)) if source_pages is None else source_pages.tolist()
    for out_page, source_page in zip(written, read, strict=True):
        if 0 <= out_page < len(out) and 0 <= source_page < len(source):
            out[out_page].copy_(source[source_page])
