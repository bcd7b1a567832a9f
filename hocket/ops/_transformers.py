"""Registers hocket's attention as an attention implementation of transformers."""

from typing import Any

import torch
from torch import Tensor

from hocket.ops._attention import scaled_dot_product_attention

# Ignoring one of these arguments of a model would silently change its results.
_UNSUPPORTED_ARGUMENTS = ("indices", "block_indices", "sinks", "cache")


def register_with_transformers() -> None:
    """After this, a model takes `attn_implementation="hocket"`."""
    from transformers import MODEL_MAPPING, AttentionInterface, AttentionMaskInterface
    from transformers.masking_utils import eager_mask, sdpa_mask

    @torch.compiler.assume_constant_result
    def takes_bool_masks(config: Any) -> bool:
        return getattr(MODEL_MAPPING.get(config, None), "_supports_sdpa", False)

    def mask(*arguments: Any, **options: Any) -> Any:
        # A model with attention of its own adds the mask to its scores, so it needs floats, and always needs a mask.
        config_class = type(options.get("config"))
        make_mask = sdpa_mask if takes_bool_masks(config_class) else eager_mask
        return make_mask(*arguments, **options)

    AttentionInterface.register("hocket", _attend)
    AttentionMaskInterface.register("hocket", mask)


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Padding and windows are in the mask. Where there is none, a single query sees all keys."""
    for name in _UNSUPPORTED_ARGUMENTS:
        if others.get(name) is not None:
            raise ValueError(f'attn_implementation="hocket" cannot use the `{name}` of {type(module).__name__}.')
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    needs_causal_mask = causal and attention_mask is None and query.shape[2] > 1
    if attention_mask is None:
        mask = position_bias
    elif position_bias is None:
        mask = attention_mask
    elif attention_mask.dtype == torch.bool:
        mask = position_bias.where(attention_mask, -torch.inf)
    else:
        mask = position_bias + attention_mask
    out = scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=mask,
        dropout_p=dropout,
        is_causal=needs_causal_mask,
        scale=scaling,
        enable_gqa=True,
        softcap=softcap,
        sinks=s_aux,
    )
    return out.transpose(1, 2).contiguous(), None
