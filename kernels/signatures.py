"""The signature of each role in workers/kernel_table.py.

Some arguments have one meaning everywhere, also in the roles that belong to one kind of block:

- `slots` has the request slot of each token, and marks the tokens that are padding.
- `add_to` is a tensor that the result is added to in place. The kernel then returns it.
- `prologue` is applied to `x` first. It is a norm, the name of a gate, or `x` already quantized to 8 bits.
"""

from typing import Protocol

from torch import Tensor

from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.rope import Rope
from hocket.kernels.moe.experts import Experts
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import QuantizedActivations
from hocket.kernels.quant.matrix import Weight
from hocket.kernels.quant.prologue import Prologue
from hocket.kernels.sampling import SamplingStates
from hocket.kernels.speculation.placement import Placed
from hocket.kernels.speculation.verify import Verified


class Embed(Protocol):
    def __call__(self, ids: Tensor, tokens: Tokens, weight: Weight, first_id: int, scale: float, /) -> Tensor: ...


class RMSNorm(Protocol):
    def __call__(
        self, x: Tensor, norm: Norm, add: Tensor | None = None, quantized: QuantizedActivations | None = None, /
    ) -> Tensor:
        """Adds `add` to `x` in place, and returns that normalized. It also fills `quantized` with the same."""


class LayerNorm(Protocol):
    def __call__(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, add: Tensor | None = None, /
    ) -> Tensor: ...


class Gemm(Protocol):
    def __call__(
        self, x: Tensor, layer: Linear, norm: Norm | None = None, add_to: Tensor | None = None, /
    ) -> Tensor: ...


class EightBitGemm(Protocol):
    def __call__(
        self, x: Tensor, layer: Linear, prologue: Prologue = None, add_to: Tensor | None = None, /
    ) -> Tensor: ...


class ActivatedLinear(Protocol):
    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, /) -> Tensor: ...


class Gate(Protocol):
    def __call__(self, gates_and_ups: Tensor, activation: str, /) -> Tensor: ...


class SigmoidGate(Protocol):
    def __call__(self, x: Tensor, gates: Tensor, /) -> Tensor: ...


class RopeAndStore(Protocol):
    def __call__(self, qkv: Tensor, rope: Rope, cache: Cache, tokens: Tokens, /) -> Tensor:
        """Writes the keys and values to the cache, and returns the rotated queries."""


class Store(Protocol):
    def __call__(self, k: Tensor, v: Tensor, cache: Cache, tokens: Tokens, /) -> None: ...


class VarlenAttention(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, bounds: Tensor, scale: float, distance_biases: Tensor | None = None, /
    ) -> Tensor: ...


class SpanAttention(Protocol):
    def __call__(
        self,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        page_table: Tensor,
        slots: Tensor,
        starts: Tensor,
        stops: Tensor,
        scale: float,
        distance_biases: Tensor | None = None,
        /,
    ) -> Tensor:
        """Each query attends to the positions from its start to its stop, in its request's pages."""


class LocalExperts(Protocol):
    def __call__(
        self,
        x: Tensor,
        layer: Experts,
        slots: Tensor,
        prologue: Norm | QuantizedActivations | None = None,
        add_to: Tensor | None = None,
        /,
    ) -> Tensor:
        """Routes the tokens, and runs their experts."""


class Sample(Protocol):
    def __call__(
        self,
        logits: Tensor,
        state: SamplingStates,
        slots: Tensor,
        positions: Tensor,
        out: Tensor,
        checked: Tensor | None = None,
        /,
    ) -> None: ...


class PlaceTokens(Protocol):
    def __call__(self, lengths: Tensor, batch: Placed, offset: int, /) -> None: ...


class VerifyDrafts(Protocol):
    def __call__(
        self,
        logits: Tensor,
        state: SamplingStates,
        slots: Tensor,
        positions: Tensor,
        out: Verified,
        forced: Tensor | None = None,
        /,
    ) -> None: ...


class SampleDraft(Protocol):
    def __call__(
        self, logits: Tensor, state: SamplingStates, slots: Tensor, positions: Tensor, index: int, /
    ) -> Tensor: ...


class CopyPages(Protocol):
    def __call__(
        self, out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None, /
    ) -> None: ...
