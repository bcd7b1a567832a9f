"""What a decoder layer asks of its two blocks. Each kind of block is built from its spec in runtime/model/specs."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, TypeVar

from torch import Tensor

from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.gemm.linear import Linear
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.rope import RopeShape
from hocket.workers.layers.parameters import ParameterLoader
from hocket.workers.layers.residual import NormedState
from hocket.workers.step import ForwardContext

RopeTables = Mapping[RopeShape, Tensor]  # The cosines and sines of each RoPE that the stage's layers use.


class WorkSizes(NamedTuple):
    """How the runner must divide a step's attention, to suit the kernels that read the pages."""

    split_target: int  # How many splits of decoding contexts fill the GPU.
    tile_sizes: tuple[int, int]  # The queries in a prefill tile, for short contexts and for long ones.


class AttentionBlock(Protocol):
    out_proj: Linear  # The layer applies it, since it is fused with the all-reduce and the residual add.

    def __call__(self, hidden: NormedState, step: ForwardContext, cache: Any, tokens: Tokens, /) -> Tensor:
        """Returns the input of `out_proj`. `cache` has the layer's pages or its recurrent state, as its spec asked."""


class AttentionClass(Protocol):
    """The class of an attention block. `spec` is of the kind that it stands beside in the table of kinds."""

    def __call__(self, spec: Any, load: ParameterLoader, shard: Shard, ropes: RopeTables, /) -> AttentionBlock: ...

    def work_sizes(self, spec: Any, shard: Shard, itemsize: int, device: DeviceInfo, /) -> WorkSizes | None:
        """None for a block without pages."""


class FeedForwardBlock(Protocol):
    @property
    def expert_load(self) -> Tensor | None:
        """How many tokens have been routed to each expert, or None for a dense block."""

    def __call__(self, hidden: NormedState, output_norm: Norm | None, /) -> None:
        """Adds the block's result to the residual stream, after `output_norm` if there is one."""


class FeedForwardClass(Protocol):
    def __call__(self, spec: Any, load: ParameterLoader, shard: Shard, /) -> FeedForwardBlock: ...


_AttentionClass = TypeVar("_AttentionClass", bound=AttentionClass)
_FeedForwardClass = TypeVar("_FeedForwardClass", bound=FeedForwardClass)


def implements_attention(block_class: _AttentionClass) -> _AttentionClass:
    """Makes mypy check a class and its constructor against `AttentionClass`. It does nothing at run time."""
    return block_class


def implements_feed_forward(block_class: _FeedForwardClass) -> _FeedForwardClass:
    """Makes mypy check a class and its constructor against `FeedForwardClass`. It does nothing at run time."""
    return block_class
