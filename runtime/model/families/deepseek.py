"""DeepSeek V2 and V3, and Kimi K2: latent attention, and experts that are chosen by group."""

from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Count, Positive, Size, require
from hocket.runtime.model.families.reading import decoder, usual_spellings, with_defaults, with_experts
from hocket.runtime.model.rope_scaling import softmax_gain
from hocket.runtime.model.shape import MLAShape, ModelShape, SharedExpert


def _latent(config: ConfigFile) -> ModelShape:
    require(config, attention_bias=False, mlp_bias=False)
    still, turning = config.get("qk_nope_head_dim", Size), config.get("qk_rope_head_dim", Size)
    latent = MLAShape(
        rank=config.get("kv_lora_rank", Size),
        query_rank=config.get("q_lora_rank", Size, None if "q_lora_rank" in config.values else 1536),
        value_size=config.get("v_head_dim", Size),
        interleaved=config.get("rope_interleave", bool, True),
    )
    if latent.rank > 512 or latent.rank % 2 or max(still, latent.value_size) > 128 or turning > 64:
        raise ConfigError(
            f"{config.name}: latent attention takes an even kv_lora_rank of at most 512, a qk_rope_head_dim of at "
            "most 64, and a qk_nope_head_dim and v_head_dim of at most 128."
        )
    shape = decoder(ConfigFile(config.name, config.values | dict(head_dim=turning, num_key_value_heads=1)))
    scale = (still + turning) ** -0.5 * softmax_gain(config)
    return replace(shape, latent=latent, head_dim=still + turning, attention_scale=scale)


def with_grouped_experts(shape: ModelShape, config: ConfigFile, sigmoid: bool, grouped: bool = True) -> ModelShape:
    require(config, moe_layer_freq=1, scoring_func="sigmoid" if sigmoid else "softmax")
    inner = config.get("moe_intermediate_size", Size)
    config = with_defaults(config, n_shared_experts=1)
    shared = config.get("n_shared_experts", Annotated[int, Meta(ge=0, le=2**14)], 0)
    shape = with_experts(
        shape,
        config,
        *usual_spellings(),
        intermediate_size=inner,
        layers=frozenset(range(max(0, config.get("first_k_dense_replace", int)), shape.layers)),
        normalize=config.get("norm_topk_prob", bool, sigmoid),
        scale=config.get("routed_scaling_factor", Positive),
        sigmoid=sigmoid,
        groups=config.get("n_group", Count) if grouped else 1,
        top_groups=config.get("topk_group", Count) if grouped else 1,
        shared=SharedExpert("shared_experts", shared * inner) if shared else None,
    )
    return replace(shape, draft_layers=config.get("num_nextn_predict_layers|num_mtp_layers", int, 0))


def deepseek_v2(config: ConfigFile) -> ModelShape:
    require(config, norm_topk_prob=False)  # Its authors' code and transformers disagree on what that would mean.
    config = with_defaults(config, n_shared_experts=2)
    method = config.get("topk_method", Literal["greedy", "group_limited_greedy"], "greedy")
    return with_grouped_experts(_latent(config), config, sigmoid=False, grouped=method != "greedy")


def deepseek_v3(config: ConfigFile) -> ModelShape:
    require(config, topk_method="noaux_tc")
    return with_grouped_experts(_latent(config), config, sigmoid=True)
