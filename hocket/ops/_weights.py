"""Quantized weights: made from dense ones or read from a checkpoint's tensors, and passed to operators."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.kernels.quant.matrix import QuantizedMatrix, Weight
from hocket.ops._checks import FLOATS, check, check_choice
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.quantization.methods import read_rules
from hocket.runtime.model.quantization.rules import EMBEDDING, HEAD, PROJECTIONS, SECONDS, Patterns
from hocket.runtime.model.quantization.schemes import AT_LOAD, Scheme
from hocket.workers.loading.formats.stored import Stored
from hocket.workers.loading.formats.table import read
from hocket.workers.loading.packing import join, layout_of, pack
from hocket.workers.loading.quantizers import quantize

_SCHEMES = AT_LOAD | {
    "fp8-blocks": Scheme("fp8", 128, 128, "32"),
    "mxfp4": Scheme("e2m1", 32, scale="e8m0"),
    "nf4": Scheme("nf4", 64, scale="32"),
    "fp4": Scheme("fp4", 64, scale="32"),
}


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class QuantizedWeight:
    """A matrix of [outputs, inputs], or a stack of them, in the layout that the kernels read."""

    _packed: QuantizedMatrix

    @classmethod
    def from_dense(cls, weight: Tensor, scheme: str, *, group_size: int | None = None) -> Self:
        """Rounds each weight to the nearest code."""
        check("weight", weight)
        if weight.ndim not in (2, 3) or not weight.numel():
            raise ValueError(f"weight must be a matrix or a stack of them, and not empty. It is {list(weight.shape)}.")
        if weight.ndim == 3:
            return cls.stack([cls.from_dense(each, scheme, group_size=group_size) for each in weight])
        check_choice("scheme", scheme, list(_SCHEMES))
        group_sizes = (32, 64, 128, 256) if scheme in ("int4", "int8", "nf4", "fp4") else ()
        check_choice("group_size", group_size, (None, *group_sizes))
        chosen = _SCHEMES[scheme]
        if group_size:
            chosen = replace(chosen, group=group_size)
        stored = quantize(weight.detach(), chosen, weight.dtype)
        return cls(_pack(stored, weight.shape, weight.device, weight.dtype))

    @classmethod
    def from_checkpoint(
        cls,
        tensors: Mapping[str, Tensor],
        name: str,
        shape: tuple[int, int],
        config: Mapping[str, Any],
        *,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Reads the layer `name`, whose `shape` is (outputs, inputs). `config` is the content of config.json."""
        check_choice("dtype", dtype, FLOATS)
        scheme = _scheme_of_layer(name, config)
        stored = read(_Layer(tensors, name, *shape), scheme) if scheme else None
        if not stored:
            raise ConfigError(f"{name} is not quantized.")
        return cls(_pack(stored, shape, torch.device(device), dtype))

    @classmethod
    def stack(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        """Stacks the weights of a layer's experts."""
        pieces = [weight._packed for weight in weights]
        kinds = {repr((layout_of(each._packed), each.shape, each.dtype, each.device)) for each in weights}
        if len(kinds) != 1 or len(pieces[0].shape) != 2:
            raise ValueError("weights must be matrices of one shape, scheme, dtype and device.")
        return cls(join(pieces, bank=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return self._packed.shape

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the activations that this weight multiplies."""
        return self._packed.dtype

    @property
    def device(self) -> torch.device:
        return self._packed.data.device

    @property
    def nbytes(self) -> int:
        return self._packed.nbytes

    def to(self, device: torch.device | str) -> Self:
        moved = {name: x.to(torch.device(device)) for name, x in self._packed.tensors().items()}
        return type(self)(dataclasses.replace(self._packed, **moved))

    def __repr__(self) -> str:
        return f"QuantizedWeight({list(self.shape)} in {self._packed.code}, for {self.dtype} on {self.device})"


def _scheme_of_layer(name: str, config: Mapping[str, Any]) -> Scheme | None:
    """Returns the scheme of the first rule in `config` that matches the layer."""
    quantization = read_rules(ConfigFile("config", dict(config)))
    if not quantization:
        return None
    kind = name if name in (HEAD, EMBEDDING) else PROJECTIONS
    deadline = time.thread_time() + SECONDS  # The patterns come from the checkpoint, and may be slow to match.
    for pattern, scheme in quantization.rules:
        if Patterns([pattern]).match(name, kind, deadline):
            return scheme
    return None


def _pack(stored: Stored, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> QuantizedMatrix:
    """The caller decides about 8-bit activations, so they are open to every weight whose layout allows them."""
    scheme = stored.scheme
    allows_eight_bits = scheme.code == "fp8" or (scheme.code == "int8" and not scheme.group)
    stored = stored._replace(scheme=replace(scheme, activations=allows_eight_bits))
    return pack(stored, range(shape[0]), range(shape[1]), device, dtype)


@dataclasses.dataclass
class _Layer:
    """One layer of a mapping of tensors, with the interface that the readers of checkpoint formats expect."""

    tensors: Mapping[str, Tensor]
    name: str
    outputs: int
    inputs: int

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.tensors

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = f"{self.name}.{suffix}"
        if name not in self.tensors:
            raise ConfigError(f"tensors lacks {name}, which the config calls for.")
        x = self.tensors[name]
        is_allowed = not shapes or x.shape in shapes
        check(name, x, None if is_allowed else shapes[0], dtypes)
        return x.detach().cpu().contiguous()

    def skip(self, *suffixes: str) -> None:
        pass


class FlatWeight(NamedTuple):
    """A weight as arguments of the types that a custom operator can take. A dense one has only its data."""

    data: Tensor
    others: list[Tensor | None]  # scales, zeros, gains and order
    code: str  # empty for a dense weight
    sizes: list[int]  # inputs, group, span and activations

    def weight(self, dtype: torch.dtype) -> Weight:
        if not self.code:
            return self.data
        scales, zeros, gains, order = self.others
        inputs, group, span, activations = self.sizes
        return QuantizedMatrix(
            code=self.code,
            inputs=inputs,
            dtype=dtype,
            data=self.data,
            scales=scales,
            zeros=zeros,
            gains=gains,
            order=order,
            group=group,
            span=span,
            activations=bool(activations),
        )


def flatten(
    name: str, weight: Tensor | QuantizedWeight, shape: Sequence[int | str], x: Tensor | None = None
) -> FlatWeight:
    """Checks that the argument `name` has that shape, and the dtype and device of `x`, and flattens it."""
    dtypes = FLOATS if x is None else [x.dtype]
    if not isinstance(weight, QuantizedWeight):
        check(name, weight, shape, dtypes, beside=x, dense=len(shape))
        return FlatWeight(data=weight, others=[], code="", sizes=[])
    matrix = weight._packed
    as_if_dense = torch.empty((), dtype=matrix.dtype, device="meta").expand(matrix.shape)
    check(name, as_if_dense, shape, dtypes)
    check(name, matrix.data, None, [matrix.data.dtype], beside=x)
    return FlatWeight(
        data=matrix.data,
        others=[matrix.scales, matrix.zeros, matrix.gains, matrix.order],
        code=matrix.code,
        sizes=[matrix.inputs, matrix.group, matrix.span, int(matrix.activations)],
    )
