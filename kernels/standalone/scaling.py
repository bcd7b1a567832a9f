"""A matrix to and from 8 bits, with a scale for each row, for each column or for all of it."""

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

_LEAST = 1e-20  # so that zeros have a scale to be divided by


@triton.jit(do_not_specialize=["rows"])
def _absmax(
    x: tensor, out: tensor, rows: tensor, columns: tensor, least: tensor, divisor: tensor,
    DIM: constexpr, BM: constexpr, BN: constexpr, STEPS: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: STEPS tiles along DIM. Sizes have the order of their bits, so an atomic on integers joins them."""
    HEIGHT: constexpr = BM if DIM else BM * STEPS
    WIDTH: constexpr = BN * STEPS if DIM else BN
    blocks = tl.cdiv(columns, WIDTH)
    m = (tl.program_id(0) // blocks).to(tl.int64) * HEIGHT + tl.arange(0, BM)
    n = tl.program_id(0) % blocks * WIDTH + tl.arange(0, BN)
    await_inputs(PDL)
    largest = tl.zeros((BM, BN), tl.float32)
    for step in tl.static_range(STEPS):
        row, column = m[:, None] + step * BM * (1 - DIM), n[None, :] + step * BN * DIM
        value = tl.load(x + row * columns + column, (row < rows) & (column < columns), 0)
        largest = tl.maximum(largest, tl.abs(value.to(tl.float32)))
    bits = tl.div_rn(tl.maximum(tl.max(largest, DIM), least), divisor).to(tl.int32, bitcast=True)
    if DIM:
        tl.atomic_max(out + m, bits, m < rows, sem="relaxed")
    else:
        tl.atomic_max(out + n, bits, n < columns, sem="relaxed")


def absmax(x: Tensor, dim: int | None, least: float = 0.0, divisor: float = 1.0) -> Tensor:
    """In float32, with both dimensions kept."""
    if dim is None:
        return absmax(absmax(x, 1).view(1, -1), 1, least, divisor)
    (rows, columns), (m, n, steps) = x.shape, (8, 256, 8) if dim else (32, 64, 32)
    out = x.new_zeros((rows, 1) if dim else (1, columns), dtype=torch.int32)
    programs = triton.cdiv(rows, m if dim else m * steps) * triton.cdiv(columns, n * steps if dim else n)
    _absmax[(programs,)](
        x, out, rows, columns, least, divisor, dim, m, n, steps, num_warps=8, **dependent_launch(x.device)
    )
    return out.view(torch.float32)


def absmax_torch(x: Tensor, dim: int | None, least: float = 0.0, divisor: float = 1.0) -> Tensor:
    return x.float().abs().amax((0, 1) if dim is None else dim, keepdim=True).clamp(min=least) / divisor


@triton.jit(do_not_specialize=["rows"])
def _rescale(
    x: tensor, scales: tensor, out: tensor, rows: tensor, columns: tensor,
    DIM: constexpr, FP8: constexpr, BM: constexpr, BN: constexpr, SM: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: a tile, from values to codes or back. Scales are shared along DIM, and FP8 comes as int8."""
    blocks = tl.cdiv(columns, BN)
    m = (tl.program_id(0) // blocks).to(tl.int64) * BM + tl.arange(0, BM)
    n = tl.program_id(0) % blocks * BN + tl.arange(0, BN)
    at, live = m[:, None] * columns + n[None, :], (m < rows)[:, None] & (n < columns)[None, :]
    await_inputs(PDL)
    value = tl.load(x + at, live, 0)
    if DIM is None:
        scale = tl.load(scales)
    elif DIM:
        scale = tl.load(scales + m, m < rows, 1)[:, None]
    else:
        scale = tl.load(scales + n, n < columns, 1)[None, :]
    if out.dtype.element_ty != tl.int8:
        result = (e4m3_values(value, None, SM) if FP8 else value.to(tl.float32)) * scale
    elif FP8:
        result = e4m3_codes(tl.clamp(value * (1 / scale), -448.0, 448.0), SM)
    else:
        result = whole_bits(tl.clamp(value * (1 / scale), -127.0, 127.0)).to(tl.int8)
    tl.store(out + at, result, live)


def rescale(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`x / scales` as codes, which saturate, or `x * scales` from codes."""
    (rows, columns), out = x.shape, x.new_empty(x.shape, dtype=dtype)
    m, n, dim = 16, 256, 0 if scales.shape[1] > 1 else 1 if len(scales) > 1 else None
    source, target = (each.view(torch.int8) if each.itemsize == 1 else each for each in (x, out))
    _rescale[(triton.cdiv(rows, m) * triton.cdiv(columns, n),)](
        source, scales, target, rows, columns, dim, torch.float8_e4m3fn in (x.dtype, dtype), m, n,
        device_info(x.device).capability, **dependent_launch(x.device),
    )  # fmt: skip
    return out


def rescale_torch(x: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype not in LARGEST_CODES:
        return (x.float() * scales).to(dtype)
    values = (x.float() / scales).clamp(-LARGEST_CODES[dtype], LARGEST_CODES[dtype])
    return (values.round() if dtype == torch.int8 else values).to(dtype)


def scale_to_fit(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Codes and their scales. Rows that a program can hold are read only once."""
    rows, columns = x.shape
    if dim != 1 or columns % CHUNK or columns > 32768:
        scales = absmax(x, dim, _LEAST, LARGEST_CODES[dtype])
        return rescale(x, scales, dtype), scales
    codes, scales = x.new_empty(x.shape, dtype=dtype), x.new_empty(rows, 1, dtype=torch.float32)
    out = QuantizedActivations(codes.view(torch.int8), scales, CODE_NAMES[dtype], triton.next_power_of_2(columns))
    quantize_into(out, x, columns)
    return codes, scales


def scale_to_fit_torch(x: Tensor, dim: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scales = absmax_torch(x, dim, _LEAST, LARGEST_CODES[dtype])
    return rescale_torch(x, scales, dtype), scales
