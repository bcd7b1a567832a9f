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
    group: int = 0  # inputs that share a scale; 0 for all of a row
    span: int = 1  # outputs that share a scale, if there are groups
    scale: Literal["16", "32", "e4m3", "e8m0", "fixed"] = "16"  # fixed: 16-bit shares of the row's largest
    zero: Literal["integer", "float"] | None = None  # Without, integers are signed.
    activations: bool = False  # whether it is meant for 8-bit activations, which share a scale as its inputs do
    shuffled: bool = False  # whether a group's inputs are scattered, as with GPTQ's act-order
    reader: str = ""  # of its tensors in a checkpoint; none if it is made at load

    def bits(self, inputs: int) -> float:
        """For each weight of a matrix with that many inputs."""
        scales = _SCALE_BITS[self.scale] / (self.group * self.span) if self.group else 0
        row_scale = 32 / inputs if not self.group or self.scale in ("e4m3", "fixed") else 0
        return CODE_BITS[self.code] + scales + row_scale + _ZERO_BITS[self.zero] / (self.group or inputs)

    def scattered_run(self, inputs: int, groups: int) -> int:
        """The run to which each group is padded, for a rank whose `inputs` hold a part of each of `groups`."""
        return min(self.group, 16 if inputs < 32 * groups else 32)


# --quantization
AT_LOAD = {
    "fp8": Scheme("fp8", activations=True),
    "int8": Scheme("int8", activations=True),
    "int4": Scheme("int4", 128, zero="integer"),
    "nvfp4": Scheme("e2m1", 16, scale="e4m3"),
    "fp8-residual": Scheme("fp8+4"),
}
