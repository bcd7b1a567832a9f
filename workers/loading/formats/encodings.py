"""The encodings of codes, scales and groups that several formats have in common."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.stored import BitFields, Module, ceil_div

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_CPU = torch.device("cpu")


def lowest_first(words: Tensor, bits: int, axis: int = 1) -> BitFields:
    """The usual packing, in which a word's first number is in its lowest bits."""
    per_word = 8 * words.element_size() // bits
    return BitFields(words=words, bits=bits, places=tuple(range(per_word)), axis=axis)


def unpack_all(fields: BitFields, num_rows: int, num_columns: int) -> Tensor:
    return fields.take(range(num_rows), range(num_columns), _CPU)


def num_int32_words(num_codes: int, bits: int) -> int:
    return ceil_div(num_codes * bits, 32)


def count_groups(module: Module, scheme: Scheme) -> int:
    """The number of scales in a row of the matrix."""
    return ceil_div(module.inputs, scheme.group) if scheme.group else 1


def read_nibbles(module: Module, suffix: str) -> BitFields:
    """Reads 4-bit codes that are stored two to a byte."""
    packed = module.get(suffix, (torch.uint8,), (module.outputs, ceil_div(module.inputs, 2)))
    return lowest_first(packed, bits=4)


def read_row_scales(module: Module, suffix: str) -> Tensor:
    """Reads per-channel scales as [outputs, 1], or a per-tensor scale as [1, 1]."""
    per_tensor_shapes = [(), (1,), (1, 1)]
    per_channel_shapes = [(module.outputs,), (module.outputs, 1)]
    return module.get(suffix, FLOATS, *per_tensor_shapes, *per_channel_shapes).reshape(-1, 1)


def read_global_scale(module: Module, suffix: str) -> float:
    value = float(module.get(suffix, FLOATS, (), (1,)))
    if not 0 < value < math.inf:
        raise ConfigError(f"{module.name}.{suffix} is {value}, and a scale must be positive and finite.")
    return value


def with_scale_width(scheme: Scheme, scales: Tensor) -> Scheme:
    """Notes in the scheme whether group scales have 16 bits or 32, which no config says."""
    if scheme.group and scales.dtype == torch.float32:
        return replace(scheme, scale="32")
    return scheme


def read_act_order(module: Module, suffix: str, scheme: Scheme) -> Tensor | None:
    """Reads each input's group (g_idx). Returns None if the groups are consecutive inputs, as without act-order."""
    if not module.has(suffix):
        if scheme.shuffled:
            raise ConfigError(f"The checkpoint lacks {module.name}.{suffix}, which its act-order calls for.")
        return None
    groups = module.get(suffix, (torch.int32, torch.int64), (module.inputs,))
    group_size = scheme.group or module.inputs
    consecutive = torch.arange(module.inputs, dtype=groups.dtype) // group_size
    if torch.equal(groups, consecutive):
        return None
    if not torch.equal(groups.sort().values, consecutive):
        raise ConfigError(f"{module.name}.{suffix} does not put {group_size} inputs in each group.")
    return groups.long()
