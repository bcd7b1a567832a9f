"""The weights and the state of a gated delta-net layer, and the layout of its input."""

from typing import NamedTuple

from torch import Tensor

from hocket.kernels.norm import Norm


class GatedDeltaWeights(NamedTuple):
    conv_kernel_size: Tensor  # [channels, width]: the depthwise causal convolution over q, k and v, which SiLU follows
    rates: Tensor  # [2, value heads] float32: A_log, and dt_bias
    norm: Norm  # weight [value size]: for each head's result, which silu(z) then gates


class State(NamedTuple):
    """A request's slot is its row. At position 0 it may hold NaN."""

    recent: Tensor  # [slots, width - 1, channels]: the last inputs of the convolution, oldest first
    memory: Tensor  # [slots, value heads, key size, value size] float32. A head's matrix is stored transposed


class GatedDeltaSizes(NamedTuple):
    """A token's input is q | k | v | z | b | a. The channels are q, k and v."""

    key_heads: int
    heads: int
    key: int
    value: int
    channels: int
    columns: int  # of the input
    width: int


def sizes_of(layer: GatedDeltaWeights, state: State) -> GatedDeltaSizes:
    (channels, width), (_, heads, key, value) = layer.conv_kernel_size.shape, state.memory.shape
    key_heads = (channels - heads * value) // (2 * key)
    return GatedDeltaSizes(key_heads, heads, key, value, channels, channels + heads * (value + 2), width)
