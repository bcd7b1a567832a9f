"""DeepSeek V2 and V3, and Kimi K2: multi-head latent attention, and experts that are chosen by group."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.expert_names import USUAL_SPELLINGS
from hocket.runtime.model.families.reading import (
    plain_decoder,
    with_attention,
    with_defaults,
    with_experts,
    with_overrides,
)
from hocket.runtime.model.rope_scaling import softmax_gain
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.mla import MLASpec
from hocket.runtime.model.specs.moe import SharedExpert


def deepseek_v2(config: ConfigFile) -> ModelShape:
    require(config, norm_topk_prob=False)  # Its authors' code and transformers disagree on what True would mean.
    config = with_defaults(config, n_shared_experts=2)
    method = config.get("topk_method", Literal["greedy", "group_limited_greedy"], "greedy")
    return with_grouped_experts(_mla_decoder(config), config, sigmoid=False, grouped=method != "greedy")


def deepseek_v3(config: ConfigFile) -> ModelShape:
    require(config, topk_method="noaux_tc")
    return with_grouped_experts(_mla_decoder(config), config, sigmoid=True)


def _mla_decoder(config: ConfigFile) -> ModelShape:
    require(config, attention_bias=False, mlp_bias=False)
    config = with_defaults(config, q_lora_rank=1536)  # A null means that queries are projected directly.
    nope_dim = config.get("qk_nope_head_dim", Size)
    rope_dim = config.get("qk_rope_head_dim", Size)
    kv_lora_rank = config.get("kv_lora_rank", Size)
    v_head_dim = config.get("v_head_dim", Size)
    if kv_lora_rank > 512 or kv_lora_rank % 2 or max(nope_dim, v_head_dim) > 128 or rope_dim > 64:
        raise ConfigError(
            f"{config.name}: latent attention takes an even kv_lora_rank of at most 512, a qk_rope_head_dim of at "
            "most 64, and a qk_nope_head_dim and v_head_dim of at most 128."
        )
    # With heads of only the rotating channels, the plain decoder has the RoPE that MLA needs.
    shape = plain_decoder(with_overrides(config, head_dim=rope_dim, num_key_value_heads=1))
    mla = MLASpec(
        hidden_size=shape.hidden_size,
        heads=shape.heads,
        kv_lora_rank=kv_lora_rank,
        q_lora_rank=config.get("q_lora_rank", Size, None),
        qk_nope_head_dim=nope_dim,
        v_head_dim=v_head_dim,
        scale=(nope_dim + rope_dim) ** -0.5 * softmax_gain(config),
        rope=shape.pages.rope,
        interleaved=config.get("rope_interleave", bool, True),
    )
    return with_attention(shape, mla)


def with_grouped_experts(shape: ModelShape, config: ConfigFile, sigmoid: bool, grouped: bool = True) -> ModelShape:
    require(config, moe_layer_freq=1, scoring_func="sigmoid" if sigmoid else "softmax")
    intermediate_size = config.get("moe_intermediate_size", Size)
    config = with_defaults(config, n_shared_experts=1)
    shared_count = config.get("n_shared_experts", Annotated[int, Meta(ge=0, le=2**14)], 0)
    shape = with_experts(
        shape,
        config,
        *USUAL_SPELLINGS,
        layers=range(config.get("first_k_dense_replace", int), shape.layers),
        intermediate_size=intermediate_size,
        normalize=config.get("norm_topk_prob", bool, sigmoid),
        scale=config.get("routed_scaling_factor", Positive),
        sigmoid=sigmoid,
        groups=config.get("n_group", Count) if grouped else 1,
        top_groups=config.get("topk_group", Count) if grouped else 1,
        shared=SharedExpert("shared_experts", shared_count * intermediate_size) if shared_count else None,
    )
    return replace(shape, draft_layers=config.get("num_nextn_predict_layers|num_mtp_layers", int, 0))
