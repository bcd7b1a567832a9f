"""What the readers share: the ways in which codes, scales and groups are stored."""

import math

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.stored import Fields, Module

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
CPU = torch.device("cpu")


def in_order(words: Tensor, bits: int, axis: int = 1) -> Fields:
    """With the first number in a word's lowest bits."""
    return Fields(words, bits, tuple(range(8 * words.element_size() // bits)), axis)


def unpacked(fields: Fields, rows: int, columns: int) -> Tensor:
    return fields.take(range(rows), range(columns), CPU)


def words(count: int, bits: int) -> int:
    """How many int32 hold that many numbers."""
    return -(-count * bits // 32)


def group_count(module: Module, scheme: Scheme) -> int:
    return -(-module.inputs // scheme.group) if scheme.group else 1


def nibbles(module: Module, suffix: str) -> Fields:
    return in_order(module.get(suffix, (torch.uint8,), (module.outputs, -(-module.inputs // 2))), 4)


def row_scales(module: Module, suffix: str) -> Tensor:
    """[outputs, 1], or [1, 1] for the whole matrix."""
    return module.get(suffix, FLOATS, (), (1,), (1, 1), (module.outputs,), (module.outputs, 1)).reshape(-1, 1)


def global_scale(module: Module, suffix: str) -> float:
    value = float(module.get(suffix, FLOATS, (), (1,)))
    if not 0 < value < math.inf:
        raise ConfigError(f"{module.name}.{suffix} is {value}, and a scale must be positive and finite.")
    return value


def as_wide_as(scheme: Scheme, scales: Tensor) -> Scheme:
    """No config says whether a group's scale has 16 bits or 32."""
    return replace(scheme, scale="32") if scheme.group and scales.dtype == torch.float32 else scheme


def shuffled_groups(module: Module, suffix: str, scheme: Scheme) -> Tensor | None:
    """Each input's group, unless they are in order. Sorting the inputs must give whole groups."""
    if not module.has(suffix):
        if scheme.shuffled:
            raise ConfigError(f"The checkpoint lacks {module.name}.{suffix}, which its act-order calls for.")
        return None
    groups = module.get(suffix, (torch.int32, torch.int64), (module.inputs,))
    plain = torch.arange(module.inputs, dtype=groups.dtype) // (scheme.group or module.inputs)
    if torch.equal(groups, plain):
        return None
    if not torch.equal(groups.sort().values, plain):
        raise ConfigError(f"{module.name}.{suffix} does not put {scheme.group or module.inputs} inputs in each group.")
    return groups.long()
