"""How quantized weights are held, as plain data: all that the planner needs to know of a format."""

from typing import Literal

from msgspec import Struct

Code = Literal["int4", "int8", "fp8", "fp8+4", "e2m1", "nf4", "fp4"]  # The last two are bitsandbytes' tables.
CODE_BITS: dict[Code, int] = {"int4": 4, "int8": 8, "fp8": 8, "fp8+4": 12, "e2m1": 4, "nf4": 4, "fp4": 4}
_SCALE_BITS = {"16": 16, "32": 32, "e4m3": 8, "e8m0": 8, "fixed": 16}
_ZERO_BITS = {None: 0, "integer": 8, "float": 16}


class Scheme(Struct, frozen=True):
    """A weight is `scale * (value of its code - zero)`, or with float zeros `scale * code + zero`."""

    code: Code
    group: int = 0  # How many inputs share a scale, or 0 if a whole row does.
    span: int = 1  # How many outputs share a scale, if there are groups.
    # How a group's scale is held. "fixed" is a 16-bit fraction of the row's largest scale.
    scale: Literal["16", "32", "e4m3", "e8m0", "fixed"] = "16"
    zero: Literal["integer", "float"] | None = None  # Without a zero, integer codes are signed.
    activations: bool = False  # Whether it is meant for 8-bit activations, which share scales as its inputs do.
    shuffled: bool = False  # Whether a group's inputs are scattered, as with GPTQ's act-order.
    reader: str = ""  # The name of the reader for its stored tensors. It is empty if the scheme is made at load.

    def bits(self, inputs: int) -> float:
        """The bits for each weight of a matrix with that many inputs, with its share of the scales and zeros."""
        group_scales = _SCALE_BITS[self.scale] / (self.group * self.span) if self.group else 0
        has_row_scale = not self.group or self.scale in ("e4m3", "fixed")
        row_scales = 32 / inputs if has_row_scale else 0
        zeros = _ZERO_BITS[self.zero] / (self.group or inputs)
        return CODE_BITS[self.code] + group_scales + row_scales + zeros

    def scattered_run(self, inputs: int, groups: int) -> int:
        """With act-order, a rank's `inputs` have a piece of each of `groups`. Each is padded to a multiple of this."""
        return min(self.group, 16 if inputs < 32 * groups else 32)


# The scheme for each value of --quantization.
AT_LOAD = {
    "fp8": Scheme("fp8", activations=True),
    "int8": Scheme("int8", activations=True),
    "int4": Scheme("int4", group=128, zero="integer"),
    "nvfp4": Scheme("e2m1", group=16, scale="e4m3"),
    "fp8-residual": Scheme("fp8+4"),
}
