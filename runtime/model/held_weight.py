"""A weight that a rank holds: how many numbers it is, and how many bytes."""

from typing import Literal, NamedTuple

from hocket.runtime.model.quantization.schemes import Scheme

# "plain" is for norms, biases and routers.
WeightRole = Literal["dense", "experts", "embedding", "head", "plain"]
_FLOAT32_BYTES = 4


class HeldWeight(NamedTuple):
    """A rank's slice of one matrix, in all the layers or experts that hold it alike."""

    role: WeightRole
    scheme: Scheme | None
    outputs: int
    inputs: int
    copies: int = 1
    float32: bool = False

    @property
    def numbers(self) -> int:
        return self.copies * self.outputs * self.inputs

    def bytes(self, itemsize: int) -> int:
        """`itemsize` is that of the model's dtype."""
        if self.scheme:
            return round(self.numbers * self.scheme.bits(self.inputs) / 8)
        return self.numbers * (_FLOAT32_BYTES if self.float32 else itemsize)
