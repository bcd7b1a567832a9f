"""Gemma 3: sliding and global layers, each with their own RoPE, and a norm after every block as well as before it."""

from typing import Any

from msgspec.structs import replace

from hocket.runtime.model.config_file import ConfigFile, Positive, Size, require
from hocket.runtime.model.families.reading import (
    gate_of,
    plain_decoder,
    with_attention_bias,
    with_defaults,
    with_gqa_settings,
    with_overrides,
    with_windows,
)
from hocket.runtime.model.rope_scaling import read_rope
from hocket.runtime.model.shape import ModelShape

# The checkpoints with a vision tower leave these settings out.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def gemma3(config: ConfigFile) -> ModelShape:
    require(config, final_logit_softcapping=None, attn_logit_softcapping=None, use_bidirectional_attention=False)
    config = with_defaults(config, **_DEFAULTS)
    ropes = config.get("rope_parameters", dict[str, dict[str, Any] | None], {})
    global_config = with_overrides(
        config,
        rope_parameters=ropes.get("full_attention"),
        rope_theta=config.get("rope_theta", Positive, 1e6),
    )
    local_settings = {
        "rope_parameters": ropes.get("sliding_attention"),
        "rope_theta": config.get("rope_local_base_freq", Positive, 1e4),
    }

    shape = with_attention_bias(plain_decoder(global_config), config)
    shape = with_gqa_settings(shape, qk_norm=True, scale=config.get("query_pre_attn_scalar", Positive, 256) ** -0.5)
    period = config.get("sliding_window_pattern", Size, 6)  # The last layer of each period is global.
    shape = with_windows(shape, config, [layer for layer in range(shape.layers) if (layer + 1) % period])
    sliding_layers = {layer for layer, pages in shape.paged_layers().items() if pages.window}
    local_rope = read_rope(ConfigFile(config.name, local_settings), shape.head_dim, shape.max_positions, 1e4)
    shape = with_gqa_settings(shape, sliding_layers, rope=local_rope)
    return replace(
        shape,
        max_positions=config.get("max_position_embeddings", Size),  # This includes the RoPE scaling already.
        gate=gate_of(config, "hidden_activation", "gelu_pytorch_tanh"),
        embedding_scale=shape.hidden_size**0.5,
        norm_offset=1.0,
        norms_after=True,
        overflows_float16=True,
        dtype=None,  # Even a checkpoint that is stored in float16 runs in bfloat16.
    )
