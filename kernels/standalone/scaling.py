"""Converts a matrix to and from 8 bits, with a scale for each row, for each column, or for all of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from hocket.kernels.device.info import await_inputs, dependent_launch, device_info
from hocket.kernels.quant.activations import CODE_NAMES, LARGEST_CODES, QuantizedActivations
from hocket.kernels.quant.codes import e4m3_codes, e4m3_values, whole_bits
from hocket.kernels.quant.matrix import CHUNK
from hocket.kernels.quant.prologue import quantize_into

_MIN_ABSMAX = 1e-20  # This gives a row of zeros a scale that it can be divided by.


@triton.jit(do_not_specialize=["rows"])
def _absmax(
    x: tensor,  # [rows, columns]
    out: tensor,  # the bits of float32 results, zero at the start
    rows: tensor,
    columns: tensor,
    minimum: tensor,
    divisor: tensor,
    DIM: constexpr,  # the dimension to reduce: 0 or 1
    BM: constexpr,
    BN: constexpr,
    STEPS: constexpr,
    PDL: constexpr,
) -> None:
    """One program: STEPS tiles along DIM. Positive floats sort as their bits do, so an integer atomic will do."""
    HEIGHT: constexpr = BM if DIM else BM * STEPS
    WIDTH: constexpr = BN * STEPS if DIM else BN
    num_blocks = tl.cdiv(columns, WIDTH)
    m = (tl.program_id(0) // num_blocks).to(tl.int64) * HEIGHT + tl.arange(0, BM)
    n = tl.program_id(0) % num_blocks * WIDTH + tl.arange(0, BN)
    ROW_STEP: constexpr = 0 if DIM else BM
    COLUMN_STEP: constexpr = BN if DIM else 0
    await_inputs(PDL)
    largest = tl.zeros((BM, BN), tl.float32)
    for step in tl.static_range(STEPS):
        row = m[:, None] + step * ROW_STEP
        column = n[None, :] + step * COLUMN_STEP
        value = tl.load(x + row * columns + column, (row < rows) & (column < columns), 0)
        largest = tl.maximum(largest, tl.abs(value.to(tl.float32)))
    result = tl.div_rn(tl.maximum(tl.max(largest, DIM), minimum), divisor)
    bits = result.to(tl.int32, bitcast=True)
    if DIM:
        tl.atomic_max(out + m, bits, m < rows, sem="relaxed")
    else:
        tl.atomic_max(out + n, bits, n < columns, sem="relaxed")


def absmax(x: Tensor, dim: int | None, minimum: float = 0.0, divisor: float = 1.0) -> Tensor:
    """Returns `max(absmax(x), minimum) / divisor` in float32, with both dimensions kept."""
    if dim is None:
        row_maxima = absmax(x, 1).view(1, -1)
        return absmax(row_maxima, 1, minimum, divisor)
    rows, columns = x.shape
    block_m, block_n, steps = (8, 256, 8) if dim else (32, 64, 32)
    if dim:
        out = x.new_zeros((rows, 1), dtype=torch.int32)
        num_programs = triton.cdiv(rows, block_m) * triton.cdiv(columns, block_n * steps)
    else:
        out = x.new_zeros((1, columns), dtype=torch.int32)
        num_programs = triton.cdiv(rows, block_m * steps) * triton.cdiv(columns, block_n)
    _absmax[(num_programs,)](
        x=x,
        out=out,
        rows=rows,
        columns=columns,
        minimum=minimum,
        divisor=divisor,
        DIM=dim,
        BM=block_m,
        BN=block_n,
        STEPS=steps,
        num_warps=8,
        **dependent_launch(x.device),
    )
    return out.view(torch.float32)


def absmax_torch(x: Tensor, dim: int | None, minimum: float = 0.0, divisor: float = 1.0) -> Tensor:
    dims = (0, 1) if dim is None else dim
    return x.float().abs().amax(dims, keepdim=True).clamp(min=minimum) / divisor


@triton.jit(do_not_specialize=["rows"])
def _rescale(
    x: tensor,
    scales: tensor,
    out: tensor,
    rows: tensor,
    columns: tensor,
    DIM: constexpr,  # the dimension along which a scale is shared, or None for both
    FP8: constexpr,  # whether the codes, which always come as int8, are FP8
    BM: constexpr,
    BN: constexpr,
    SM: constexpr,
    PDL: constexpr,
) -> None:
    """One program: one tile, from values to codes or back."""
    num_blocks = tl.cdiv(columns, BN)
    m = (tl.program_id(0) // num_blocks).to(tl.int64) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % num_blocks * BN + tl.arange(0, BN)
    offsets = m[:, None] * columns + n[None, :]
    live = (m < rows)[:, None] & (n < columns)[None, :]
    await_inputs(PDL)
    value = tl.load(x + offsets, live, 0)
    if DIM is None:
        scale = tl.load(scales)
    elif DIM:
        scale = tl.load(scales + m, m < rows, 1)[:, None]
    else:
        scale = tl.load(scales + n, n < columns, 1)[None, :]
    if out.dtype.element_ty != tl.int8:
        decoded = e4m3_values(value, None, SM) if FP8 else value.to(tl.float32)
        result = decoded * scale
    elif FP8:
        result = e4m3_codes(tl.clamp(value * (1 / scale), -448.0, 448.0), SM)
    else:
        result = whole_bits(tl.clamp(value * (1 / scale), -127.0, 127.0)).to(tl.int8)
    tl.store(out + offsets, result, live)


def _codes_as_int8(x: Tensor) -> Tensor:
    return x.view(torch.int8) if x.itemsize == 1 else x


def rescale(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns `x / scales` as codes, which saturate, if `dtype` has 8 bits. Otherwise it returns `x * scales`."""
    rows, columns = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    dim = None
    if scales.shape[1] > 1:
        dim = 0
    elif scales.shape[0] > 1:
        dim = 1
    block_m = 16
    block_n = 256
    _rescale[(triton.cdiv(rows, block_m) * triton.cdiv(columns, block_n),)](
        x=_codes_as_int8(x),
        scales=scales,
        out=_codes_as_int8(out),
        rows=rows,
        columns=columns,
        DIM=dim,
        FP8=torch.float8_e4m3fn in (x.dtype, dtype),
        BM=block_m,
        BN=block_n,
        SM=device_info(x.device).capability,
        **dependent_launch(x.device),
    )
    return out


def rescale_torch(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in LARGEST_CODES:
        return (x.float() * scales).to(dtype)
    largest = LARGEST_CODES[dtype]
    values = (x.float() / scales).clamp(-largest, largest)
    if dtype == torch.int8:
        values = values.round()
    return values.to(dtype)


def scale_to_fit(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantizes `x`, and returns the codes and their scales. Rows that a program can hold are read only once."""
    rows, columns = x.shape
    if dim != 1 or columns % CHUNK or columns > 32768:
        scales = absmax(x, dim, _MIN_ABSMAX, LARGEST_CODES[dtype])
        return rescale(x, scales, dtype), scales
    codes = x.new_empty(x.shape, dtype=dtype)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    out = QuantizedActivations(
        codes=codes.view(torch.int8), scales=scales, code=CODE_NAMES[dtype], group=triton.next_power_of_2(columns)
    )
    quantize_into(out, x, columns)
    return codes, scales


def scale_to_fit_torch(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = absmax_torch(x, dim, _MIN_ABSMAX, LARGEST_CODES[dtype])
    return rescale_torch(x, scales, dtype), scales
