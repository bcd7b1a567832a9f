"""The weights and the state of a gated delta net layer, and the layout of its input.

A token's input is q | k | v | z | b | a. A short causal convolution runs over q, k and v, which are its channels.
z gates the output. b and a have one number for each value head, and give beta, the strength of the token's write to
the recurrent state, and the decay of that state.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hocket.kernels.norm import Norm


class GatedDeltaWeights(NamedTuple):
    conv_weight: Tensor  # [channels, conv_kernel_size]: the depthwise convolution, which SiLU follows
    rates: Tensor  # [2, value heads] float32: A_log, and dt_bias
    norm: Norm  # It has a weight of [value_dim], and applies to each head's result, which silu(z) then gates.


class State(NamedTuple):
    """The states of all request slots. The state of a request at position 0 may hold NaN."""

    conv: Tensor  # The conv state, [slots, conv_kernel_size - 1, channels]: the last inputs, oldest first.
    # The recurrent state, [slots, value heads, key_dim, value_dim] float32. A head's matrix is stored transposed.
    recurrent: Tensor
    log: Sequence[Tensor] = ()  # The fields of `Log`. Only an engine that verifies drafts has them.

    def of_layer(self, index: int) -> "State":
        """One layer's part, if each tensor has a first dimension for the layers."""
        return State(self.conv[index], self.recurrent[index], [logged[index] for logged in self.log])


class Log(NamedTuple):
    """What it takes to apply the tokens of a verifying step to the states later. Each is [slots, tokens, ...].

    A token multiplies a head's recurrent state by its decay, and then adds the outer product of its write and its key.
    """

    inputs: Tensor  # [..., channels], before the convolution
    keys: Tensor  # [..., key heads, key_dim] float32, normalized
    writes: Tensor  # [..., value heads, value_dim] float32
    decays: Tensor  # [..., value heads] float32


class GatedDeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    channels: int
    input_size: int
    conv_kernel_size: int

    def kernel_arguments(self) -> dict[str, int]:
        return dict(
            KEY_HEADS=self.key_heads,
            HEADS=self.value_heads,
            K=self.key_dim,
            V=self.value_dim,
            CHANNELS=self.channels,
            INPUT_SIZE=self.input_size,
            CONV_SIZE=self.conv_kernel_size,
        )


def sizes_of(layer: GatedDeltaWeights, state: State) -> GatedDeltaSizes:
    channels, conv_kernel_size = layer.conv_weight.shape
    _, value_heads, key_dim, value_dim = state.recurrent.shape
    return GatedDeltaSizes(
        key_heads=(channels - value_heads * value_dim) // (2 * key_dim),
        value_heads=value_heads,
        key_dim=key_dim,
        value_dim=value_dim,
        channels=channels,
        input_size=channels + value_heads * (value_dim + 2),
        conv_kernel_size=conv_kernel_size,
    )
