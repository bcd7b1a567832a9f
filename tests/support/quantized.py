"""Checkpoints that each format's own tool wrote, what the tool says they hold, and the plain reading of a `Stored`."""

from pathlib import Path

import torch
from safetensors.torch import load_file

from hocket import ConfigError

FIXTURES = {
    path.parent.name: path.parent for path in sorted(Path(__file__).parents[1].glob("fixtures/*/model.safetensors"))
}
# fmt: off
_TABLES = {
    "e2m1": [sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
    "fp4": [sign * value / 12 for sign in (1, -1) for value in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    "nf4": [
        -1, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0,
        0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1,
    ],
}
# fmt: on


def expected(name):
    """A prompt's ids, and transformers' [tokens, vocabulary] logprobs in float32 after each, on the tool's values."""
    tensors = load_file(FIXTURES[name] / "expected.bin")
    return tensors["prompt"].tolist(), tensors["logprobs"]


def projections(name):
    """By quantized module: signs for its outputs and then its inputs, and the tool's `W @ right`, then `left @ W`."""
    tensors = load_file(FIXTURES[name] / "expected.bin")
    modules = [key.removesuffix(":signs") for key in tensors if key.endswith(":signs")]
    return {module: (tensors[f"{module}:signs"].double(), tensors[f"{module}:products"].double()) for module in modules}


class DictModule:
    """A `Module` over loaded tensors, which notes the names that it has accounted for."""

    def __init__(self, tensors, name, outputs, inputs, expert=None):
        self.tensors, self.name, self.outputs, self.inputs, self.expert = tensors, name, outputs, inputs, expert
        self.used = set()

    def has(self, suffix):
        return f"{self.name}.{suffix}" in self.tensors

    def get(self, suffix, dtypes, *shapes):
        name = f"{self.name}.{suffix}"
        if name not in self.tensors:
            raise ConfigError(f"lacks {name}")
        tensor = self.tensors[name] if self.expert is None else self.tensors[name][self.expert]
        if tensor.dtype not in dtypes or (shapes and tuple(tensor.shape) not in shapes):
            raise ConfigError(f"{name} is {tensor.dtype} {list(tensor.shape)}")
        self.used.add(name)
        return tensor

    def skip(self, *suffixes):
        self.used.update(f"{self.name}.{suffix}" for suffix in suffixes)


def dequantize(stored, outputs, inputs):
    """[outputs, inputs] in float64."""
    scheme, codes = stored.scheme, stored.codes.take(range(outputs), range(inputs), torch.device("cpu"))
    groups = torch.arange(inputs) // (scheme.group or inputs) if stored.groups is None else stored.groups

    def spread(numbers):
        rows = torch.arange(outputs) // (scheme.span if len(numbers) > 1 else outputs)
        return numbers.double()[rows][:, groups]

    if scheme.code in _TABLES:
        values = torch.tensor(_TABLES[scheme.code], dtype=torch.float64)[codes.long()]
    elif scheme.code == "fp8":
        values = codes.view(torch.float8_e4m3fn).double()
    elif scheme.zero == "float":
        return spread(stored.scales) * codes + spread(stored.zeros)
    else:
        values = codes.double() - (spread(stored.zeros) if scheme.zero else 2 ** (stored.codes.bits - 1))
    return stored.gain * spread(stored.scales) * values
