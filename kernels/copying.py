"""One kernel that fills, copies between any two layouts and dtypes, and gathers or scatters pages."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_TILE_BYTES = 8192
HOST_PROGRAMS = 64  # They keep a PCIe link busy, and leave the GPU to other work.


@triton.jit
def _converted(x: tensor, FROM: constexpr, TO: constexpr, DTYPE: constexpr) -> tensor:
    """As torch does it. bfloat16 travels as int16, because the interpreter would round it wrongly."""
    if FROM == "bfloat16":
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    if TO == "bool":
        x = x != 0
    elif TO == "bfloat16":
        bits = x.to(tl.float32).to(tl.int32, bitcast=True)
        x = tl.where(bits & 0x7FFFFFFF > 0x7F800000, 0x7FC0, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    elif TO == "float16":
        x = x.to(tl.float32)
    return x.to(DTYPE)


@triton.jit
def _move(out: tensor, source: tensor, at: tensor, bits: tensor, live: tensor, FROM: constexpr, TO: constexpr) -> None:
    DTYPE: constexpr = out.dtype.element_ty
    tl.store(out, bits.to(DTYPE) if source is None else _converted(tl.load(source + at, live), FROM, TO, DTYPE), live)


@triton.jit
def _start(offset: tensor, pages: tensor, page: tensor, stride: tensor, least: tensor, most: tensor) -> tl.tuple:
    """How far a side is moved, and whether it stays within its memory."""
    at, inside = page * stride, True
    if pages is not None:
        page = tl.load(pages + page).to(tl.int64)
        at, inside = page * stride, (page >= least) & (page <= most)
    if offset is not None:
        at = tl.load(offset).to(tl.int64)
        inside = (at >= least) & (at <= most)
    return at, inside


@triton.jit(do_not_specialize=["bits", "tiles", "out_least", "out_most", "source_least", "source_most"])
def _copy(
    out: tensor, source: tensor, bits: tensor, out_offset: tensor, source_offset: tensor,
    out_pages: tensor, source_pages: tensor, out_page_stride: tensor, source_page_stride: tensor,
    out_least: tensor, out_most: tensor, source_least: tensor, source_most: tensor,
    sizes: tl.tuple, out_strides: tl.tuple, source_strides: tl.tuple, tiles: tensor,
    BM: constexpr, BN: constexpr, FROM: constexpr, TO: constexpr,
) -> None:  # fmt: skip
    """One program: tiles of BN by BM along the first two axes. Pages are the axis after the last."""
    across, down = tl.cdiv(sizes[0], BN), tl.cdiv(sizes[1], BM)
    for tile in range(tl.program_id(0).to(tl.int64), tiles, tl.num_programs(0)):
        n = tile % across * BN + tl.arange(0, BN)[None, :]
        m = tile // across % down * BM + tl.arange(0, BM)[:, None]
        to, at = n * out_strides[0] + m * out_strides[1], n * source_strides[0] + m * source_strides[1]
        rest = tile // across // down
        for axis in tl.static_range(2, len(sizes)):
            index, rest = rest % sizes[axis], rest // sizes[axis]
            to, at = to + index * out_strides[axis], at + index * source_strides[axis]
        shift, writable = _start(out_offset, out_pages, rest, out_page_stride, out_least, out_most)
        start, readable = _start(source_offset, source_pages, rest, source_page_stride, source_least, source_most)
        if writable & readable:
            # Wide accesses need no ragged mask, and starts that the compiler knows to be aligned.
            if (tile % across < sizes[0] // BN) & ((shift | start) % 16 == 0):
                _move(out + (shift // 16 * 16 + to), source, start // 16 * 16 + at, bits, m < sizes[1], FROM, TO)
            else:
                _move(out + (shift + to), source, start + at, bits, (m < sizes[1]) & (n < sizes[0]), FROM, TO)


class _Side(NamedTuple):
    data: Tensor  # without the axis of pages
    offset: Tensor | None = None
    pages: Tensor | None = None
    page_stride: int = 0
    least: int = 0  # that the offset, or a page's number, may be
    most: int = 0


def _axes(out: Tensor, source: Tensor) -> list[tuple[int, ...]]:
    """Each one's size and both strides, joined where they can be. The densest of `out` is first, then `source`'s."""
    axes: list[tuple[int, ...]] = []
    for size, to, at in sorted(zip(out.shape, out.stride(), source.stride(), strict=True), key=lambda axis: axis[1]):
        if axes and (to, at) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        elif size > 1:
            axes.append((size, to, at))
    axes[1:] = sorted(axes[1:], key=lambda axis: axis[2] or math.inf)
    return axes + [(1, 0, 0)] * (2 - len(axes))


def _launch(out: _Side, source: _Side | None, pages: int = 1, bits: int = 0) -> None:
    read, kinds = source or out, [None, None]
    sizes, out_strides, source_strides = zip(*_axes(out.data, read.data), strict=True)
    tensors = [side.data.view(_WORDS[side.data.itemsize]) for side in (out, read)]
    if out.data.dtype != read.data.dtype:
        kinds = [str(side.data.dtype).removeprefix("torch.") for side in (read, out)]  # type: ignore[misc]
        held = zip((out.data, read.data), tensors, strict=True)
        tensors = [words if data.dtype in (torch.bool, torch.bfloat16) else data for data, words in held]
    numbers, across = min(4096, _TILE_BYTES // max(each.itemsize for each in tensors)), triton.next_power_of_2(sizes[0])
    crossed = 0 < source_strides[1] < source_strides[0]
    n = min(across, numbers // min(64, triton.next_power_of_2(sizes[1])) if crossed else numbers)
    m = min(numbers // n, triton.next_power_of_2(sizes[1]))
    tiles = triton.cdiv(sizes[0], n) * triton.cdiv(sizes[1], m) * math.prod(sizes[2:]) * pages
    _copy[(min(tiles, HOST_PROGRAMS if out.data.is_cpu or read.data.is_cpu else 2**31 - 1),)](
        tensors[0], source and tensors[1], bits, out.offset, read.offset, out.pages, read.pages,
        out.page_stride, read.page_stride, out.least, out.most, read.least, read.most,
        sizes, out_strides, source_strides, tiles, m, n, *kinds,
    )  # fmt: skip


def _movable(x: Tensor, offset: Tensor | None) -> _Side:
    last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return _Side(
        x, offset, None, 0, -int(x.storage_offset()), x.untyped_storage().nbytes() // x.itemsize - 1 - int(last)
    )


def fill(out: Tensor, value: float) -> None:
    if out.numel():
        bits = torch.full((), value, dtype=out.dtype, device="cpu").view(_WORDS[out.itemsize])
        _launch(_Side(out), None, bits=int(bits))


def fill_torch(out: Tensor, value: float) -> None:
    out.fill_(value)


def copy(out: Tensor, source: Tensor, out_offset: Tensor | None = None, source_offset: Tensor | None = None) -> None:
    """Of one shape. An offset moves its tensor within its storage; if either would leave that, nothing is copied."""
    if out.numel():
        _launch(_movable(out, out_offset), _movable(source, source_offset))


def copy_torch(
    out: Tensor, source: Tensor, out_offset: Tensor | None = None, source_offset: Tensor | None = None
) -> None:
    moved = []
    for side in _movable(out, out_offset), _movable(source, source_offset):
        x, shift = side.data, 0 if side.offset is None else int(side.offset)
        if not (x.numel() and side.least <= shift <= side.most):
            return
        moved.append(x.as_strided(x.shape, x.stride(), x.storage_offset() + shift))
    moved[0].copy_(moved[1])


def copy_pages(out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None) -> None:
    """`out[out_pages] = source[source_pages]`, where None takes all in order. A pair with no such page is skipped."""
    count = len(out if out_pages is None else out_pages)
    if count and out.numel() and source.numel():
        sides = (
            _Side(x[0], None, pages, x.stride(0), 0, len(x) - 1)
            for x, pages in ((out, out_pages), (source, source_pages))
        )
        _launch(next(sides), next(sides), count)


def copy_pages_torch(out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None) -> None:
    to, at = (
        range(len(x)) if pages is None else pages.tolist() for x, pages in ((out, out_pages), (source, source_pages))
    )
    for out_page, source_page in zip(to, at, strict=True):
        if 0 <= out_page < len(out) and 0 <= source_page < len(source):
            out[out_page].copy_(source[source_page])
