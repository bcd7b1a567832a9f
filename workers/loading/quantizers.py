"""Round-to-nearest quantization, with no calibration. It serves --quantization, and random weights of any scheme."""

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.quant.matrix import TABLES
from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats.stored import BitFields, Stored

_FP8_MAX = 448
_MAX_VALUE = {"int4": 7, "int8": 127, "fp8": _FP8_MAX, "fp8+4": _FP8_MAX, "e2m1": 6, "nf4": 1, "fp4": 1}
_MIN_SCALE = 2.0**-24  # This is the smallest positive float16.


def quantize(weight: Tensor, scheme: Scheme, dtype: torch.dtype) -> Stored:
    """Quantizes whole rows of a matrix.

    Unless the scheme's blocks span several rows, each row is rounded on its own. So the result does not depend on how
    the rows are sharded.
    """
    num_rows, num_inputs = weight.shape
    bits = CODE_BITS[scheme.code]
    max_code = 2**bits - 1
    # A block of `span` rows and `group_size` inputs shares a scale.
    group_size = scheme.group or num_inputs
    span = scheme.span if scheme.group else 1

    def for_each_weight(block_values: Tensor) -> Tensor:
        """Turns [row blocks, groups] into [rows, groups, 1]."""
        return block_values.repeat_interleave(span, dim=0)[:, :, None]

    padding = (0, -num_inputs % group_size, 0, -num_rows % span)
    grouped = F.pad(weight.float(), padding).unflatten(1, (-1, group_size))  # [rows, groups, group_size]
    blocks = grouped.unflatten(0, (-1, span))  # [row blocks, span, groups, group_size]
    # A block's range always includes 0.
    low = blocks.amin(dim=(1, 3)).clamp(max=0)
    high = blocks.amax(dim=(1, 3)).clamp(min=0)

    exact_scales = (high - low) / max_code if scheme.zero else torch.maximum(high, -low) / _MAX_VALUE[scheme.code]
    scales, gain = _round_scales(exact_scales.clamp(min=_MIN_SCALE), scheme, dtype)
    # Codes are chosen for the scales as they are stored, so the rounding of the scales adds no error.
    effective_scales = (scales.float() * gain).clamp(min=_MIN_SCALE / _FP8_MAX)
    values = grouped / for_each_weight(effective_scales)

    zeros = None
    if scheme.code.startswith("int"):
        if scheme.zero:
            zero_points = (-low / effective_scales).round().clamp(0, max_code)
        else:
            zero_points = torch.full_like(low, 2 ** (bits - 1))
        codes = (values.round() + for_each_weight(zero_points)).clamp(0, max_code).to(torch.uint8)
        if scheme.zero == "integer":
            zeros = zero_points.to(torch.uint8)
        elif scheme.zero == "float":
            zeros = (-zero_points * effective_scales).to(dtype)
    else:
        codes = _nearest_float_codes(values, scheme.code)

    # Only random weights ask for act-order here, and for them any order will do.
    groups = torch.arange(num_inputs).flip(0) // group_size if scheme.shuffled else None
    return Stored(
        scheme=scheme,
        codes=BitFields(words=codes.flatten(1)[:num_rows, :num_inputs], bits=bits),
        scales=scales,
        zeros=zeros,
        gain=gain,
        groups=groups,
    )


def _round_scales(scales: Tensor, scheme: Scheme, dtype: torch.dtype) -> tuple[Tensor, float | Tensor]:
    """Returns the scales in the scheme's own type, and the gain that multiplies them."""
    if scheme.scale == "e4m3":
        row_gains = scales.amax(dim=1, keepdim=True) / _FP8_MAX
        return (scales / row_gains).to(torch.float8_e4m3fn), row_gains
    if scheme.scale == "e8m0":
        return scales.log2().ceil().exp2(), 1.0
    if scheme.scale == "16" and scheme.group:
        # A float32 model on a CPU gets 16-bit scales too, so that it shows what a GPU would lose.
        scale_dtype = dtype if dtype.itemsize == 2 else torch.bfloat16
        return scales.to(scale_dtype), 1.0
    return scales, 1.0


def _nearest_float_codes(values: Tensor, code: str) -> Tensor:
    if code == "fp8":
        return values.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    if code == "fp8+4":
        # Times 2**-120, a number's bfloat16 exponent equals its FP8 exponent, and its mantissa has four more bits.
        magnitudes = (values.abs().clamp(max=_FP8_MAX) * 2.0**-120).bfloat16().view(torch.int16)
        sign_bits = (values < 0).short() << 11
        return magnitudes | sign_bits
    levels, code_of_level = torch.tensor(TABLES[code], device=values.device).sort()
    midpoints = (levels[1:] + levels[:-1]) / 2
    nearest_levels = torch.bucketize(values, midpoints, out_int32=True)
    return code_of_level.to(torch.uint8)[nearest_levels]
