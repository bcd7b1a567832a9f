"""The integers and 4-bit floats of compressed-tensors."""

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats import parts
from hocket.workers.loading.formats.stored import Fields, Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    return _floats(module, scheme) if scheme.code == "e2m1" else _integers(module, scheme)


def _floats(module: Module, scheme: Scheme) -> Stored:
    codes, shape = parts.nibbles(module, "weight_packed"), (module.outputs, parts.group_count(module, scheme))
    if scheme.scale == "e8m0":
        return Stored(scheme, codes, module.get("weight_scale", (torch.uint8,), shape).view(torch.float8_e8m0fnu))
    scales = module.get("weight_scale", (torch.float8_e4m3fn,), shape)
    return Stored(scheme, codes, scales, gain=1 / parts.global_scale(module, "weight_global_scale"))


def _integers(module: Module, scheme: Scheme) -> Stored:
    bits, shape = CODE_BITS[scheme.code], (module.outputs, module.inputs)
    if module.has("weight_packed"):
        packed = module.get("weight_packed", (torch.int32,), (module.outputs, parts.words(module.inputs, bits)))
        codes = parts.in_order(packed.view(torch.uint8), bits)
    else:
        codes = _signed(module.get("weight", (torch.int8,), shape), bits)
    if module.has("weight_shape"):
        said = module.get("weight_shape", (torch.int32, torch.int64), (2,)).tolist()
        if tuple(said) != shape:
            raise ConfigError(f"{module.name}.weight_shape is {said}, and config.json implies {list(shape)}.")
    if scheme.group:
        scales = module.get("weight_scale", parts.FLOATS, (module.outputs, parts.group_count(module, scheme)))
    else:
        scales = parts.row_scales(module, "weight_scale")
    groups = parts.shuffled_groups(module, "weight_g_idx", scheme)
    scheme = replace(parts.as_wide_as(scheme, scales), shuffled=groups is not None)
    return Stored(scheme, codes, scales, _zeros(module, scheme, scales), groups=groups)


def _signed(numbers: Tensor, bits: int) -> Fields:
    """One to a byte, in two's complement."""
    return Fields(numbers.view(torch.uint8), bits, flip=2 ** (bits - 1))


def _zeros(module: Module, scheme: Scheme, scales: Tensor) -> Tensor | None:
    """Packed along the outputs, or a byte each. Early versions of the tool stored those of symmetric weights too."""
    suffix, bits, (rows, columns) = "weight_zero_point", CODE_BITS[scheme.code], scales.shape
    if not scheme.zero and not module.has(suffix):
        return None
    if module.get(suffix, (torch.int32, torch.int8)).dtype == torch.int32:
        fields = parts.in_order(module.get(suffix, (torch.int32,), (parts.words(rows, bits), columns)), bits, axis=0)
    else:
        shapes = [(rows, columns), *([(rows,)] if columns == 1 else [])]
        fields = _signed(module.get(suffix, (torch.int8,), *shapes).reshape(rows, columns), bits)
    zeros = parts.unpacked(fields, rows, columns)
    if not scheme.zero and (zeros != 2 ** (bits - 1)).any():
        raise ConfigError(f"{module.name}.{suffix} is not zero, and config.json says that the weights are symmetric.")
    return zeros if scheme.zero else None
