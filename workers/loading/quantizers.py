"""Rounds weights to the nearest code, with no calibration: for --quantization, and for random weights of any scheme."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.quant.matrix import TABLES
from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats.stored import Fields, Stored

_LARGEST = {"int4": 7, "int8": 127, "fp8": 448, "fp8+4": 448, "e2m1": 6, "nf4": 1, "fp4": 1}
_TINY = 2.0**-24  # float16's least


def quantize(rows: Tensor, scheme: Scheme, dtype: torch.dtype) -> Stored:
    """Unless blocks span rows, each row is rounded on its own, so the result does not depend on how ranks cut them."""
    (count, inputs), bits = rows.shape, CODE_BITS[scheme.code]
    group, span = (scheme.group, scheme.span) if scheme.group else (inputs, 1)
    blocks = F.pad(rows.float(), (0, -inputs % group, 0, -count % span)).unflatten(1, (-1, group))
    low, high = blocks.unflatten(0, (-1, span)).amin((1, 3)), blocks.unflatten(0, (-1, span)).amax((1, 3))
    low, high = low.clamp(max=0), high.clamp(min=0)
    exact = (high - low) / (2**bits - 1) if scheme.zero else torch.maximum(high, -low) / _LARGEST[scheme.code]
    scales, gain = _round_scales(exact.clamp(min=_TINY), scheme, dtype)
    steps, zeros = (scales.float() * gain).clamp(min=_TINY / 448), None
    values = blocks / steps.repeat_interleave(span, 0)[:, :, None]
    if scheme.code.startswith("int"):
        nought = (-low / steps).round().clamp(0, 2**bits - 1) if scheme.zero else torch.full_like(low, 2 ** (bits - 1))
        codes = (values.round() + nought.repeat_interleave(span, 0)[:, :, None]).clamp(0, 2**bits - 1).to(torch.uint8)
        zeros = {None: None, "integer": nought.to(torch.uint8), "float": (-nought * steps).to(dtype)}[scheme.zero]
    else:
        codes = _nearest(values, scheme.code)
    groups = torch.arange(inputs).flip(0) // group if scheme.shuffled else None
    return Stored(scheme, Fields(codes.flatten(1)[:count, :inputs], bits), scales, zeros, gain, groups)


def _round_scales(scales: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, float | Tensor]:
    if scheme.scale == "e4m3":
        gain = scales.amax(1, keepdim=True) / 448
        return (scales / gain).to(torch.float8_e4m3fn), gain
    if scheme.scale == "e8m0":
        return scales.log2().ceil().exp2(), 1.0
    # On a CPU too they are of 16 bits, so that it shows what a GPU would lose.
    short = dtype if dtype.itemsize == 2 else torch.bfloat16
    return scales.to(short) if scheme.scale == "16" and scheme.group else scales, 1.0


def _nearest(values: Tensor, code: str) -> Tensor:
    if code == "fp8":
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    if code == "fp8+4":  # Scaled so, an FP8 number has the same exponent in bfloat16, and four more bits of mantissa.
        return (values.abs().clamp(max=448) * 2.0**-120).bfloat16().view(torch.int16) | (values < 0).short() << 11
    table, codes = torch.tensor(TABLES[code], device=values.device).sort()
    return codes.to(torch.uint8)[torch.bucketize(values, (table[1:] + table[:-1]) / 2, out_int32=True)]
