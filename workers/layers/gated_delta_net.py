"""The gated delta net. A rank has whole key heads, with their value heads."""

from collections.abc import Iterator

from torch import Tensor

from hocket.kernels.gated_delta.forward import GatedDeltaWeights, State
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.shape import GatedDeltaShape, ModelShape
from hocket.runtime.model.sharding import Shard
from hocket.workers.layers.parameters import Rows, column_parallel, row_parallel, scaled
from hocket.workers.layers.residual import Residual
from hocket.workers.loading.weights import TensorSlice, Weights
from hocket.workers.step import ForwardContext


class GatedDeltaNet:
    def __init__(self, weights: Weights, shape: ModelShape, shard: Shard, layer: int) -> None:
        assert shape.delta
        prefix, delta, mine = f"model.layers.{layer}.linear_attn.", shape.delta, shard.key_heads
        heads, channels = scaled(mine, delta.group), delta.key_heads * delta.channels
        self.projection = column_parallel(weights, shape, False, *_projections(delta, mine, prefix + "in_proj_"))
        conv_kernel_size = (
            TensorSlice(prefix + "conv1d.weight", (channels, 1, delta.conv_kernel_size), (cut,))
            for cut in _channels(delta, mine)
        )
        rates = (TensorSlice(prefix + name, (delta.value_heads,), (heads,)) for name in ("A_log", "dt_bias"))
        gains = weights.tensor((delta.value_size,), TensorSlice(prefix + "norm.weight", (delta.value_size,)))
        self.net = GatedDeltaWeights(
            weights.tensor((len(mine) * delta.channels, delta.conv_kernel_size), *conv_kernel_size),
            weights.tensor((2, len(heads)), *rates, float32=True),
            Norm(gains, shape.norm_eps),
        )
        values = delta.value_heads * delta.value_size, scaled(heads, delta.value_size)
        self.out = row_parallel(weights, shape, False, prefix + "out_proj", *values)

    def __call__(self, x: Residual, norm: Norm, step: ForwardContext, state: State, tokens: Tokens) -> Tensor:
        return step.kernels.delta_net(x.project(norm, self.projection), self.net, state, tokens, step.work)


def _channels(delta: GatedDeltaShape, mine: range) -> list[range]:
    """Those heads' queries, keys and values, among all."""
    keys = delta.key_heads * delta.key_size
    return [
        scaled(mine, delta.key_size),
        scaled(mine, delta.key_size, keys),
        scaled(mine, delta.group * delta.value_size, 2 * keys),
    ]


def _projections(delta: GatedDeltaShape, mine: range, prefix: str) -> Iterator[Rows]:
    """Queries, keys, values, output gates, strengths of writing, and rates of forgetting."""
    values = delta.group * delta.value_size
    if delta.interleaved:
        for name, sizes in ("qkvz", (delta.key_size, delta.key_size, values, values)), ("ba", (delta.group,) * 2):
            for i, size in enumerate(sizes):
                starts = (head * sum(sizes) + sum(sizes[:i]) for head in mine)
                yield from ((prefix + name, delta.key_heads * sum(sizes), range(at, at + size)) for at in starts)
    else:
        yield from ((prefix + "qkv", delta.key_heads * delta.channels, cut) for cut in _channels(delta, mine))
        for name, size in ("z", values), ("b", delta.group), ("a", delta.group):
            yield prefix + name, delta.key_heads * size, scaled(mine, size)
