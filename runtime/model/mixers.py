"""The sizes of the block in which a layer's tokens meet: attention, latent attention or a delta net."""

from typing import NamedTuple

from hocket.runtime.model.shape import GatedDeltaShape, MLAShape, ModelShape


class Matrix(NamedTuple):
    name: str
    outputs: int
    inputs: int
    delicate: bool = False  # so that it is not quantized at load
    unpacked: bool = False  # however it is stored


class Mixer(NamedTuple):
    """A rank's part. The ranks sum the results of the last matrix."""

    matrices: list[Matrix]
    small: int  # other numbers in the model's dtype
    wide: int  # numbers in float32
    activations: int  # the most numbers that a token has in it at once


def mixer(shape: ModelShape, recurrent: bool, heads: int, kv_heads: int, key_heads: int) -> Mixer:
    """For a rank with that many of each."""
    if shape.delta and recurrent:
        return _delta_net(shape.hidden_size, shape.delta, key_heads)
    return _latent_attention(shape, shape.latent, heads) if shape.latent else _attention(shape, heads, kv_heads)


def whole_mixer(shape: ModelShape, recurrent: bool) -> Mixer:
    return mixer(shape, recurrent, shape.heads, shape.kv_heads, shape.delta.key_heads if shape.delta else 0)


def _attention(shape: ModelShape, heads: int, kv_heads: int) -> Mixer:
    hidden, results, keys = shape.hidden_size, heads * shape.head_dim, kv_heads * shape.head_dim
    queries, gains = results * (1 + shape.gated_attention), 2 * shape.head_dim * shape.qk_norm
    sizes = dict(q=(queries, hidden), k=(keys, hidden), v=(keys, hidden), o=(hidden, results))
    return Mixer(
        [Matrix(f"self_attn.{name}_proj", *size) for name, size in sizes.items()],
        small=(queries + 2 * keys) * shape.qkv_bias + hidden * shape.out_bias + (0 if shape.norm_offset else gains),
        wide=heads * shape.sinks + (gains if shape.norm_offset else 0),
        activations=2 * queries + 2 * keys,
    )


def _latent_attention(shape: ModelShape, latent: MLAShape, heads: int) -> Mixer:
    hidden, queries, narrow = shape.hidden_size, heads * shape.head_dim, latent.query_rank or 0
    expanded, cached = heads * (shape.head_dim - shape.rope.size + latent.value_size), sum(shape.cached_sizes)
    matrices = [Matrix("self_attn.q_proj", queries, hidden)]
    if narrow:
        matrices = [Matrix("self_attn.q_a_proj", narrow, hidden), Matrix("self_attn.q_b_proj", queries, narrow)]
    matrices += [
        Matrix("self_attn.kv_a_proj_with_mqa", cached, hidden),
        Matrix("self_attn.kv_b_proj", expanded, latent.rank, delicate=True, unpacked=True),
        Matrix("self_attn.o_proj", hidden, heads * latent.value_size),
    ]
    absorbed = heads * (cached + latent.rank)
    return Mixer(matrices, latent.rank + narrow, 0, 3 * narrow + 2 * cached + queries + 2 * expanded + absorbed)


def _delta_net(hidden: int, delta: GatedDeltaShape, key_heads: int) -> Mixer:
    heads, channels = key_heads * delta.group, key_heads * delta.channels
    values = heads * delta.value_size
    large, small = dict(qkv=channels, z=values), dict(b=heads, a=heads)
    if delta.interleaved:
        large, small = dict(qkvz=channels + values), dict(ba=2 * heads)
    matrices = [Matrix(f"linear_attn.in_proj_{name}", n, hidden, name in small) for name, n in (large | small).items()]
    matrices.append(Matrix("linear_attn.out_proj", hidden, values))
    return Mixer(matrices, channels * delta.conv_kernel_size + delta.value_size, 2 * heads, 2 * channels + 4 * values)


def state_bytes(delta: GatedDeltaShape, key_heads: int, itemsize: int) -> int:
    """Of one request in one layer."""
    state = 4 * delta.group * delta.key_size * delta.value_size
    return key_heads * (state + (delta.conv_kernel_size - 1) * delta.channels * itemsize)
