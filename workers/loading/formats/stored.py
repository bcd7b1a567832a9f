"""A quantized matrix as a checkpoint holds it. Each format's reader describes its tensors in these terms."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hocket.runtime.model.quantization.schemes import Scheme

Indices = range | Tensor  # A selection of rows or columns: consecutive ones, or any that a tensor lists.


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


class BitFields(NamedTuple):
    """A matrix of small unsigned numbers, packed several to a word along one axis.

    `words` is a view of a mapped file, so only the part that `take` is asked for is ever read.
    """

    words: Tensor  # [outputs, inputs] of uint8 or int32, shorter along `axis` by the packing.
    bits: int
    places: tuple[int, ...] = (0,)  # A word's i-th number starts at bit `bits * places[i]`.
    axis: int = 1
    flip: int = 0  # Each number is XORed with this, which turns two's complement into an unsigned code.

    def take(self, rows: Indices, columns: Indices, device: torch.device) -> Tensor:
        """Unpacks those rows and columns, as uint8, or as int16 if the numbers have more than 8 bits."""
        selections = [rows, columns]
        bounds = [_bounding_range(selection) for selection in selections]
        slices = [slice(bound.start, bound.stop) for bound in bounds]

        # Along the packed axis, whole words are read.
        per_word = len(self.places)
        first_word = bounds[self.axis].start // per_word
        end_word = ceil_div(bounds[self.axis].stop, per_word)
        slices[self.axis] = slice(first_word, end_word)
        bounds[self.axis] = range(first_word * per_word, end_word * per_word)
        words = self.words[tuple(slices)].to(device)

        dtype = torch.uint8 if self.bits <= 8 else torch.int16
        shifted = [(words >> (self.bits * place)).to(dtype) for place in self.places]
        numbers = torch.stack(shifted, dim=self.axis + 1).flatten(self.axis, self.axis + 1)

        for axis, selection in enumerate(selections):
            first = bounds[axis].start
            if isinstance(selection, range):
                numbers = numbers.narrow(axis, selection.start - first, len(selection))
            else:
                numbers = numbers.index_select(axis, (selection - first).to(device))
        mask = (1 << self.bits) - 1
        return (numbers & mask) ^ self.flip


def _bounding_range(indices: Indices) -> range:
    if isinstance(indices, range):
        return indices
    return range(int(indices.min()), int(indices.max()) + 1)


class Stored(NamedTuple):
    """Weight (n, k) is `gain * scales[n // span, g] * (value of codes[n, k] - zeros[n, g])`, where g is k's group.

    Integer codes are unsigned, so without zero points the code 8 (or 128) stands for 0. Float zero points are added
    after the scale. The bits of an e2m1 code are its sign, exponent and mantissa, from the highest.
    """

    scheme: Scheme  # The config's scheme, corrected where the tensors say more than the config does.
    codes: BitFields
    scales: Tensor  # [outputs / span, inputs / group] rounded up, of any float dtype. Without groups, also [1, 1].
    zeros: Tensor | None = None  # The zero points, shaped like the scales: uint8, or floats.
    gain: float | Tensor = 1.0  # A second scale, or [outputs, 1] of them. Only with e4m3 scales, or without groups.
    groups: Tensor | None = None  # [inputs]: each input's group under act-order (g_idx). Otherwise g is k // group.


class Module(Protocol):
    """The tensors of one linear layer, each found by its suffix, such as "weight", "weight_scale" or "qzeros"."""

    name: str
    outputs: int
    inputs: int

    def has(self, suffix: str) -> bool: ...

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """Returns a mapped view. Raises unless it has one of the dtypes and, if any are given, one of the shapes."""

    def skip(self, *suffixes: str) -> None:
        """Marks those tensors as used, where they exist. They have no bearing on the weights."""
