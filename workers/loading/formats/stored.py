"""A quantized matrix as a checkpoint holds it. Each format's reader describes its tensors in these terms."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hocket.runtime.model.quantization.schemes import Scheme

Indices = range | Tensor  # of rows or columns


class Fields(NamedTuple):
    """A matrix of unsigned numbers, several to a word. It is a view, of which only what is taken is ever read."""

    words: Tensor  # [outputs, inputs], of uint8 or int32, with `axis` packed
    bits: int
    places: tuple[int, ...] = (0,)  # where in a word each successive number sits, counted in fields from the lowest
    axis: int = 1
    flip: int = 0  # bits to invert in each number

    def take(self, rows: Indices, columns: Indices, device: torch.device) -> Tensor:
        """[rows, columns] uint8, or int16 if that is too narrow."""
        per, cuts = len(self.places), [rows, columns]
        spans = [cut if isinstance(cut, range) else range(int(cut.min()), int(cut.max()) + 1) for cut in cuts]
        packed = spans[self.axis]
        spans[self.axis] = range(packed.start // per * per, -(-packed.stop // per) * per)
        slices = [slice(span.start, span.stop) for span in spans]
        slices[self.axis] = slice(packed.start // per, -(-packed.stop // per))
        words = self.words[tuple(slices)].to(device)
        fields = [
            (words >> self.bits * place).to(torch.uint8 if self.bits <= 8 else torch.int16) for place in self.places
        ]
        numbers = torch.stack(fields, self.axis + 1).flatten(self.axis, self.axis + 1)
        for axis, (cut, span) in enumerate(zip(cuts, spans, strict=True)):
            if isinstance(cut, range):
                numbers = numbers.narrow(axis, cut.start - span.start, len(cut))
            else:
                numbers = numbers.index_select(axis, (cut - span.start).to(device))
        return numbers & ((1 << self.bits) - 1) ^ self.flip


class Stored(NamedTuple):
    """Weight (n, k) is `gain * scales[n // span, g] * (value of codes[n, k] - zeros[n, g])`, where g is k's group.

    Integer codes count from the lowest value, so that without zeros 8 or 128 is nought. Float zeros are added after the
    scale. An e2m1 code is its sign, exponent and mantissa, from the highest bit.
    """

    scheme: Scheme  # as the tensors have it, where they say more than the config
    codes: Fields
    scales: Tensor  # [outputs / span, inputs / group] rounded up, of any float dtype; without groups also [1, 1]
    zeros: Tensor | None = None  # shaped as the scales: uint8, or floats
    gain: float | Tensor = 1.0  # or [outputs, 1]; only with e4m3 scales, or without groups
    groups: Tensor | None = None  # [inputs], unless g is k // group


class Module(Protocol):
    """One matrix's tensors, by what follows the module's name: "weight", "weight_scale", "qzeros"."""

    name: str
    outputs: int
    inputs: int

    def has(self, suffix: str) -> bool: ...

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """A mapped view. It must have one of the dtypes and, if any are given, one of the shapes."""

    def skip(self, *suffixes: str) -> None:
        """Accounts for those of the tensors that are present, and have no bearing on the weights."""
