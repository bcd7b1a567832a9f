"""Quantized weights: made from dense ones or read from a checkpoint's tensors, and passed to operators."""

import dataclasses
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.kernels.quant.matrix import TENSORS, QuantizedMatrix, Weight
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
    """[outputs, inputs], or a stack of them, in the layout that the kernels read."""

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
        check_choice("group_size", group_size, (None, *(32, 64, 128, 256) * (scheme in ("int4", "int8", "nf4", "fp4"))))
        chosen = replace(_SCHEMES[scheme], group=group_size or _SCHEMES[scheme].group)
        return cls(_pack(quantize(weight.detach(), chosen, weight.dtype), weight.shape, weight.device, weight.dtype))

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
        """The layer `name`, of that many outputs and inputs. `config` is what config.json holds."""
        check_choice("dtype", dtype, FLOATS)
        said, kind = read_rules(ConfigFile("config", dict(config))), name if name in (HEAD, EMBEDDING) else PROJECTIONS
        rules, deadline = said.rules if said else (), time.thread_time() + SECONDS
        scheme = next((scheme for pattern, scheme in rules if Patterns([pattern]).match(name, kind, deadline)), None)
        if not (stored := scheme and read(_Layer(tensors, name, *shape), scheme)):
            raise ConfigError(f"{name} is not quantized.")
        return cls(_pack(stored, shape, torch.device(device), dtype))

    @classmethod
    def stack(cls, weights: Sequence["QuantizedWeight"]) -> Self:
        """One for each expert."""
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
        """That of the activations."""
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


def _pack(stored: Stored, shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> QuantizedMatrix:
    """The caller decides about 8-bit activations, so they are open to every weight whose layout allows them."""
    scheme = stored.scheme
    able = scheme.code == "fp8" or (scheme.code == "int8" and not scheme.group)
    stored = stored._replace(scheme=replace(scheme, activations=able))
    return pack(stored, range(shape[0]), range(shape[1]), device, dtype)


@dataclasses.dataclass
class _Layer:
    """A `Module`, for the readers of formats."""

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
        check(name, x, shapes[0] if shapes and x.shape not in shapes else None, dtypes)
        return x.detach().cpu().contiguous()

    def skip(self, *suffixes: str) -> None:
        pass


class Flat(NamedTuple):
    """A weight in the types that torch can trace. One that is not quantized has only its data."""

    data: Tensor
    others: list[Tensor | None]
    code: str
    sizes: list[int]

    def weight(self, dtype: torch.dtype) -> Weight:
        if not self.code:
            return self.data
        (inputs, group, span, activations), (scales, zeros, gains, order) = self.sizes, self.others
        return QuantizedMatrix(
            self.code, inputs, dtype, self.data, scales, zeros, gains, order, group, span, bool(activations)
        )


def flatten(name: str, weight: Tensor | QuantizedWeight, shape: Sequence[int | str], x: Tensor | None = None) -> Flat:
    """Checks its shape too, and that it suits `x`."""
    if not isinstance(weight, QuantizedWeight):
        check(name, weight, shape, FLOATS if x is None else [x.dtype], beside=x, dense=len(shape))
        return Flat(weight, [], "", [])
    packed = weight._packed
    outline = torch.empty((), dtype=packed.dtype, device="meta").expand(packed.shape)
    check(name, outline, shape, FLOATS if x is None else [x.dtype])
    check(name, packed.data, None, [packed.data.dtype], beside=x)
    sizes = [packed.inputs, packed.group, packed.span, int(packed.activations)]
    return Flat(packed.data, [getattr(packed, other) for other in TENSORS[1:]], packed.code, sizes)
