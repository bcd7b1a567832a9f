"""A quantized weight as it lies in a device's memory. Every format is repacked to this, so all share the kernels.

A code is the 4 or 8 bits that are stored for one weight. A row is padded to whole chunks of 32 codes.

- A chunk of 4-bit codes is eight 16-bit words, and nibble j of word i is code 8j + i. A shift and a mask then give a
  thread neighbouring weights, in the order that tensor cores take them.
- 8-bit codes are in their natural order, and integers among them are signed.
- A row of "fp8+4" is its FP8 bytes, and then a nibble for each byte, which continues its mantissa.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hocket.kernels.device.info import device_info

CHUNK = 32

# The values of the first eight codes. The other eight are their negatives.
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
# The value of each 4-bit code that is not an integer.
TABLES: dict[str, tuple[float, ...]] = {
    "e2m1": (*_E2M1, *(-value for value in _E2M1)),
    "fp4": (*_FP4, *(-value for value in _FP4)),
    "nf4": (
        -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
        -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
    ),
}  # fmt: skip

TENSORS = "data", "scales", "zeros", "gains", "order"  # the fields of `QuantizedMatrix` that hold tensors


_DEFAULT_ZEROS = {"int4": 8, "int8": 128}
_SCALE_DTYPES = {torch.int8: torch.float8_e4m3fn, torch.uint8: torch.float8_e8m0fnu}  # what stored bits stand for


@dataclass(frozen=True)
class QuantizedMatrix:
    """A weight of [outputs, inputs]. In a bank of experts, every tensor has the experts as a further first dimension.

    With `scale = scales[n // span, k // group]`, and `value` for what its code stands for, weight (n, k) is

        gains[n] * scale * (value - zero)    with integer zeros, or none
        gains[n] * (scale * value + zero)    with float zeros
    """

    code: str  # "int4", "int8", "fp8", "fp8+4", or a key of TABLES
    inputs: int
    dtype: torch.dtype  # of the activations
    data: Tensor  # [outputs, words]
    scales: Tensor | None = None  # floats; int8 for e4m3's bits, uint8 for e8m0's, int16 for whole numbers
    zeros: Tensor | None = None  # shaped as the scales: uint8, which counts from the lowest code, or floats
    gains: Tensor | None = None  # [outputs] float32
    order: Tensor | None = None  # int32, for GPTQ's act-order: the input that each column takes, or -1 for none
    group: int = 0  # how many columns share a scale
    span: int = 1  # how many rows share a scale
    activations: bool = False  # whether it can take 8-bit activations

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.inputs

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Any]:
        """Returns the tensors that are present, by field name."""
        fields = {name: getattr(self, name) for name in TENSORS}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, expert: int) -> "QuantizedMatrix":
        return replace(self, **{name: tensor[expert] for name, tensor in self.tensors().items()})


Weight = Tensor | QuantizedMatrix


def is_ordered(weight: Weight) -> bool:
    """Whether the weight's columns are permuted, so that activations must go through `reorder` first."""
    return isinstance(weight, QuantizedMatrix) and weight.order is not None


def depth_of(weight: Weight) -> int:
    """The number of columns that a kernel multiplies. With an order, there may be more columns than inputs."""
    if isinstance(weight, QuantizedMatrix) and weight.order is not None:
        return weight.order.shape[-1]
    return weight.shape[-1]


def takes_eight_bits(weight: object) -> bool:
    return isinstance(weight, QuantizedMatrix) and weight.activations


def weight_arguments(weight: Weight) -> dict[str, Any]:
    """Returns the arguments by which every kernel that multiplies takes its weight. CODE is None for a dense one."""
    if isinstance(weight, Tensor):
        return dict(weight=weight, scales=None, zeros=None, gains=None, CODE=None, GROUP=0, SPAN=1, SM=0)
    # When Triton compiles ahead, it takes a string that names one of its dtypes for that dtype.
    code = "i8" if weight.code == "int8" else weight.code
    return dict(
        weight=weight.data,
        scales=weight.scales,
        zeros=weight.zeros,
        gains=weight.gains,
        CODE=code,
        GROUP=weight.group,
        SPAN=weight.span,
        SM=device_info(weight.data.device).capability,
    )


def pack_codes(codes: Tensor, code: str) -> Tensor:
    """Packs unsigned codes [outputs, columns] into the layout of `QuantizedMatrix.data`."""
    padding = -codes.shape[1] % CHUNK
    if padding:
        codes = F.pad(codes, (0, padding))
    if code == "fp8+4":
        nibbles = (codes[:, ::2] & 15) | ((codes[:, 1::2] & 15) << 4)
        return torch.cat([codes >> 4, nibbles], 1).to(torch.int8)
    if code == "int8":
        return (codes ^ 128).contiguous().view(torch.int8)
    if code == "fp8":
        return codes.contiguous().view(torch.int8)
    planes: Tensor = codes.unflatten(1, (-1, 4, 8))  # [outputs, chunks, nibble, word]
    packed_bytes = planes[:, :, ::2] | (planes[:, :, 1::2] << 4)
    return packed_bytes.transpose(2, 3).flatten(1).contiguous().view(torch.int16)


def _code_values(weight: QuantizedMatrix) -> Tensor:
    """Returns what each code stands for, in float32, before zeros and scales."""
    data = weight.data
    if weight.code == "int8":
        return data.float() + 128
    if weight.code == "fp8":
        return data.view(torch.float8_e4m3fn).float()
    if weight.code == "fp8+4":
        fp8_bytes, nibble_bytes = data.short().tensor_split([data.shape[1] * 2 // 3], 1)
        nibbles = torch.stack([nibble_bytes, nibble_bytes >> 4], 2).flatten(1) & 15
        # The 12 bits go into a float16, whose exponent bias is larger by 8.
        bits = ((fp8_bytes << 7) & ~0x4000) | (nibbles << 3)
        return bits.view(torch.float16).float() * 256
    chunks = data.unflatten(1, (-1, 8))
    codes = torch.stack([(chunks >> shift) & 15 for shift in (0, 4, 8, 12)], 2).flatten(1)
    if weight.code == "int4":
        return codes.float()
    return torch.tensor(TABLES[weight.code], device=data.device).take(codes.long())


def dense_weight(weight: Weight, dtype: torch.dtype) -> Tensor:
    """Dequantizes to [outputs, inputs]. This is the torch reference of every kernel that unpacks weights."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    depth = depth_of(weight)
    values = _code_values(weight)[:, :depth]
    zeros = weight.zeros
    scales = weight.scales

    def per_weight(per_group: Tensor) -> Tensor:
        return per_group.float().repeat_interleave(weight.span, 0).repeat_interleave(weight.group, 1)[:, :depth]

    if zeros is None:
        values -= _DEFAULT_ZEROS.get(weight.code, 0)
    elif not zeros.is_floating_point():
        values -= per_weight(zeros)
    if scales is not None:
        scale_dtype = _SCALE_DTYPES.get(scales.dtype, scales.dtype)
        values *= per_weight(scales.view(scale_dtype))
    if zeros is not None and zeros.is_floating_point():
        values += per_weight(zeros)
    if weight.gains is not None:
        values *= weight.gains[:, None]
    if weight.order is not None:
        # Columns that take no input land in an extra first column, which is dropped.
        restored = values.new_zeros(len(values), weight.inputs + 1)
        values = restored.index_add_(1, weight.order + 1, values)[:, 1:]
    return values.to(dtype)
