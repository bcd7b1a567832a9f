"""A quantized weight as it lies in a device's memory. Every format is repacked to this, so all share the kernels.

A row is padded to whole chunks of 32 codes. A chunk of 4-bit codes is eight 16-bit words, and nibble j of word i is
code 8j + i: a shift and a mask then give a thread neighbouring weights, in the order that tensor cores take them.
8-bit codes are in order, and integers among them signed. A row of "fp8+4" is its FP8 bytes and then a nibble for each,
which continues the mantissa.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.device.info import device_info

CHUNK = 32
_E2M1, _FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6), (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
TABLES: dict[str, tuple[float, ...]] = {
    "e2m1": (*_E2M1, *(-value for value in _E2M1)),
    "fp4": (*_FP4, *(-value for value in _FP4)),
    "nf4": (
        -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
        -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
    ),
}  # fmt: skip
TENSORS = "data", "scales", "zeros", "gains", "order"


@dataclass(frozen=True)
class QuantizedMatrix:
    """Weight (n, k) is `gains[n] * scales[n // span, k // group] * (value of its code - zero)`, or with float zeros
    `... * value + zero`. In a bank, every tensor has the experts as a first dimension."""

    code: str
    inputs: int
    dtype: torch.dtype  # of the activations
    data: Tensor  # [outputs, words]
    scales: Tensor | None = None  # floats; int8 for e4m3's bits, uint8 for e8m0's, int16 for whole numbers
    zeros: Tensor | None = None  # shaped as the scales: uint8, which counts from the lowest code, or floats
    gains: Tensor | None = None  # [outputs] float32
    order: Tensor | None = None  # int32: the input that each column takes, or -1 for none
    group: int = 0
    span: int = 1
    activations: bool = False  # whether it can take 8-bit activations

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Any]:
        return {name: tensor for name in TENSORS if (tensor := getattr(self, name)) is not None}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        return replace(self, **{name: tensor[expert] for name, tensor in self.tensors().items()})


Weight = Tensor | QuantizedMatrix


def is_ordered(weight: Weight) -> bool:
    return isinstance(weight, QuantizedMatrix) and weight.order is not None


def depth_of(weight: Weight) -> int:
    """The columns that a kernel multiplies."""
    return (weight.order if isinstance(weight, QuantizedMatrix) and weight.order is not None else weight).shape[-1]


def takes_eight_bits(weight: object) -> bool:
    return isinstance(weight, QuantizedMatrix) and weight.activations


def weight_arguments(weight: Weight) -> dict[str, Any]:
    """How every kernel that multiplies is given its weight."""
    if isinstance(weight, Tensor):
        return dict(weight=weight, scales=None, zeros=None, gains=None, CODE=None, GROUP=0, SPAN=1, SM=0)
    tensors = dict(weight=weight.data, scales=weight.scales, zeros=weight.zeros, gains=weight.gains)
    # When Triton compiles ahead, it takes a string that names one of its dtypes for that dtype.
    code = "i8" if weight.code == "int8" else weight.code
    return dict(tensors, CODE=code, GROUP=weight.group, SPAN=weight.span, SM=device_info(weight.data.device)[0])


def pack_codes(codes: Tensor, code: str) -> Tensor:
    """From unsigned codes [outputs, columns] to `Packed.data`."""
    codes = F.pad(codes, (0, -codes.shape[1] % CHUNK)) if codes.shape[1] % CHUNK else codes
    if code == "fp8+4":
        nibbles = codes[:, ::2] & 15 | (codes[:, 1::2] & 15) << 4
        return torch.cat([codes >> 4, nibbles], 1).to(torch.int8)
    if code in ("fp8", "int8"):
        return (codes ^ 128 if code == "int8" else codes).contiguous().view(torch.int8)
    planes: Tensor = codes.unflatten(1, (-1, 4, 8))
    pairs = planes[:, :, ::2] | planes[:, :, 1::2] << 4
    return pairs.transpose(2, 3).flatten(1).contiguous().view(torch.int16)


def _values(weight: QuantizedMatrix) -> Tensor:
    data = weight.data
    if weight.code == "int8":
        return data.float() + 128
    if weight.code == "fp8":
        return data.view(torch.float8_e4m3fn).float()
    if weight.code == "fp8+4":
        high, low = data.short().tensor_split([data.shape[1] * 2 // 3], 1)
        nibbles = torch.stack([low, low >> 4], 2).flatten(1) & 15
        return (high << 7 & ~0x4000 | nibbles << 3).view(torch.float16).float() * 256
    codes = torch.stack([data.unflatten(1, (-1, 8)) >> shift & 15 for shift in (0, 4, 8, 12)], 2).flatten(1)
    if weight.code == "int4":
        return codes.float()
    return torch.tensor(TABLES[weight.code], device=data.device).take(codes.long())


def dense_weight(weight: Weight, dtype: torch.dtype) -> Tensor:
    """[outputs, inputs], in torch. It is the twin of all unpacking."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    values, zeros, scales = _values(weight)[:, : depth_of(weight)], weight.zeros, weight.scales

    def spread(x: Tensor) -> Tensor:
        return x.float().repeat_interleave(weight.span, 0).repeat_interleave(weight.group, 1)[:, : values.shape[1]]

    if zeros is None:
        values -= {"int4": 8, "int8": 128}.get(weight.code, 0)
    elif not zeros.is_floating_point():
        values -= spread(zeros)
    if scales is not None:
        bits = {torch.int8: torch.float8_e4m3fn, torch.uint8: torch.float8_e8m0fnu}
        values *= spread(scales.view(bits.get(scales.dtype, scales.dtype)))
    if zeros is not None and zeros.is_floating_point():
        values += spread(zeros)
    if weight.gains is not None:
        values *= weight.gains[:, None]
    if weight.order is not None:
        values = values.new_zeros(len(values), weight.inputs + 1).index_add_(1, weight.order + 1, values)[:, 1:]
    return values.to(dtype)
