"""Reads the integer and FP4 formats of compressed-tensors. Its FP8 is read by `fp8.py`."""

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats.encodings import (
    FLOATS,
    count_groups,
    lowest_first,
    num_int32_words,
    read_act_order,
    read_global_scale,
    read_nibbles,
    read_row_scales,
    unpack_all,
    with_scale_width,
)
from hocket.workers.loading.formats.stored import BitFields, Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    if scheme.code == "e2m1":
        return _read_fp4(module, scheme)
    return _read_integers(module, scheme)


def _read_fp4(module: Module, scheme: Scheme) -> Stored:
    """Reads MXFP4, whose scales are e8m0, or NVFP4, whose scales are e4m3."""
    codes = read_nibbles(module, "weight_packed")
    scales_shape = (module.outputs, count_groups(module, scheme))
    if scheme.scale == "e8m0":
        exponents = module.get("weight_scale", (torch.uint8,), scales_shape)
        return Stored(scheme=scheme, codes=codes, scales=exponents.view(torch.float8_e8m0fnu))
    scales = module.get("weight_scale", (torch.float8_e4m3fn,), scales_shape)
    # This tool's global scale divides, where ModelOpt's multiplies.
    gain = 1 / read_global_scale(module, "weight_global_scale")
    return Stored(scheme=scheme, codes=codes, scales=scales, gain=gain)


def _read_integers(module: Module, scheme: Scheme) -> Stored:
    bits = CODE_BITS[scheme.code]
    shape = (module.outputs, module.inputs)
    if module.has("weight_packed"):
        packed = module.get("weight_packed", (torch.int32,), (module.outputs, num_int32_words(module.inputs, bits)))
        codes = lowest_first(packed.view(torch.uint8), bits)
    else:
        codes = _signed_bytes(module.get("weight", (torch.int8,), shape), bits)

    if module.has("weight_shape"):
        stored_shape = module.get("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if tuple(stored_shape) != shape:
            raise ConfigError(f"{module.name}.weight_shape is {stored_shape}, and config.json implies {list(shape)}.")

    if scheme.group:
        scales = module.get("weight_scale", FLOATS, (module.outputs, count_groups(module, scheme)))
    else:
        scales = read_row_scales(module, "weight_scale")
    groups = read_act_order(module, "weight_g_idx", scheme)
    scheme = replace(with_scale_width(scheme, scales), shuffled=groups is not None)
    zeros = _read_zero_points(module, scheme, scales)
    return Stored(scheme=scheme, codes=codes, scales=scales, zeros=zeros, groups=groups)


def _signed_bytes(numbers: Tensor, bits: int) -> BitFields:
    """Describes numbers that are stored one to a byte, in two's complement."""
    return BitFields(words=numbers.view(torch.uint8), bits=bits, flip=2 ** (bits - 1))


def _read_zero_points(module: Module, scheme: Scheme, scales: Tensor) -> Tensor | None:
    """Zero points are packed along the outputs, or take a byte each. Symmetric weights have none."""
    suffix = "weight_zero_point"
    if not scheme.zero and not module.has(suffix):
        return None

    bits = CODE_BITS[scheme.code]
    num_rows, num_columns = scales.shape
    is_packed = module.get(suffix, (torch.int32, torch.int8)).dtype == torch.int32
    if is_packed:
        packed = module.get(suffix, (torch.int32,), (num_int32_words(num_rows, bits), num_columns))
        fields = lowest_first(packed, bits, axis=0)
    else:
        shapes: list[tuple[int, ...]] = [(num_rows, num_columns)]
        if num_columns == 1:
            shapes.append((num_rows,))
        numbers = module.get(suffix, (torch.int8,), *shapes)
        fields = _signed_bytes(numbers.reshape(num_rows, num_columns), bits)
    zeros = unpack_all(fields, num_rows, num_columns)
    if scheme.zero:
        return zeros

    # Early versions of the tool stored zero points for symmetric weights too.
    if (zeros != 2 ** (bits - 1)).any():
        raise ConfigError(f"{module.name}.{suffix} is not zero, and config.json says that the weights are symmetric.")
    return None
