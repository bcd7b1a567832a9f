"""Random quantized weights in every layout that the kernels tell apart."""

import torch

from hocket.kernels.quant.activations import rounded_values
from hocket.runtime.model.quantization.schemes import AT_LOAD, Scheme
from hocket.workers.loading.packing import pack
from hocket.workers.loading.quantizers import quantize
from support.tensors import DEVICE

SCHEMES = AT_LOAD | {
    "w4a16": Scheme("int4", 128),
    "act-order": Scheme("int4", 64, zero="integer", shuffled=True),
    "int4-rows": Scheme("int4", zero="integer"),
    "int4-by-16": Scheme("int4", 16, zero="integer"),
    "affine-4": Scheme("int4", 32, zero="float"),
    "affine-8": Scheme("int8", 64, zero="float"),
    "w8a16": Scheme("int8", 96, zero="integer"),
    "fp8-blocks": Scheme("fp8", 128, 128, "32", activations=True),
    "mxfp4": Scheme("e2m1", 32, scale="e8m0"),
    "nf4": Scheme("nf4", 64, scale="fixed"),
    "fp4": Scheme("fp4", 64, scale="32"),
}
EIGHT_BITS = [name for name, scheme in SCHEMES.items() if scheme.activations]


def random_packed(name, outputs, inputs, dtype):
    """Rows and stretches of columns differ in size, so that a scale from the wrong place shows."""
    rows = torch.rand(outputs, 1, device=DEVICE) + 0.3
    columns = (torch.rand(inputs // 16 + 1, device=DEVICE) + 0.3).repeat_interleave(16)[:inputs]
    weight = torch.randn(outputs, inputs, device=DEVICE) * rows * columns * inputs**-0.5
    return pack(quantize(weight, SCHEMES[name], dtype), range(outputs), range(inputs), DEVICE, dtype)


def assert_rounded(rounded, expected):
    """Each number is within half a step: e4m3 has three bits of mantissa, and an int8 has 127 steps to its largest."""
    got, largest = rounded_values(rounded, *expected.shape), expected.abs().amax(1, keepdim=True)
    room = largest / 254 if rounded.code == "int8" else expected.abs() / 16 + largest / 448 / 1024
    assert ((got - expected).abs() <= 1.01 * room).all()
