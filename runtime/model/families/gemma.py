"""Gemma 3: local and global layers with a RoPE each, and a norm after every block too."""

from typing import Any

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, Positive, Size, require
from hocket.runtime.model.families.reading import decoder, gate_of, with_attention_bias, with_defaults, with_windows
from hocket.runtime.model.rope_scaling import read_rope
from hocket.runtime.model.shape import ModelShape

# The checkpoints with a vision tower leave these out.
_USUAL = dict(
    vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256, max_position_embeddings=131072,
    tie_word_embeddings=True,
)  # fmt: skip


def gemma3(config: ConfigFile) -> ModelShape:
    require(config, final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False)
    config, ropes = with_defaults(config, **_USUAL), config.get("rope_parameters", dict[str, dict[str, Any] | None], {})
    far = dict(rope_parameters=ropes.get("full_attention"), rope_theta=config.get("rope_theta", Positive, 1e6))
    near = dict(
        rope_parameters=ropes.get("sliding_attention"), rope_theta=config.get("rope_local_base_freq", Positive, 1e4)
    )
    shape = with_attention_bias(decoder(ConfigFile(config.name, config.values | far)), config)
    every = config.get("sliding_window_pattern", Size, 6)
    return replace(
        with_windows(shape, config, [i for i in range(shape.layers) if (i + 1) % every]),
        local_rope=read_rope(ConfigFile(config.name, near), shape.head_dim, shape.max_positions, 1e4),
        max_positions=config.get("max_position_embeddings", Size),  # which counts the scaling already
        gate=gate_of(config, "hidden_activation", "gelu_pytorch_tanh"),
        attention_scale=config.get("query_pre_attn_scalar", Positive, 256) ** -0.5,
        embedding_scale=shape.hidden_size**0.5,
        qk_norm=True,
        norm_offset=1.0,
        norms_after=True,
        overflows_float16=True,
        dtype=None,  # Even a checkpoint that is stored in float16 runs in bfloat16.
    )
