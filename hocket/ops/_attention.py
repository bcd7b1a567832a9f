"""Attention over a batch, over packed sequences and over paged caches."""

import torch
from torch import Tensor

from hocket.kernels.attention.flash import Scoring, Sequences, flash_attention, flash_attention_torch
from hocket.kernels.attention.merge import Result, empty_result, merge_results, merge_results_torch
from hocket.kernels.device.info import device_info
from hocket.kernels.mla.paged import latent_paged, latent_paged_torch, slot_stride
from hocket.ops._caches import cache_views, check_latent_caches
from hocket.ops._checks import FLOATS, INDICES, check
from hocket.ops._operator import choose, operator


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Works as torch's function of this name does, without dropout. A query that sees no key gets zeros."""
    check("query", query)
    device_type = query.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        query, key, value = (x.to(dtype) for x in (query, key, value))
    for name, x in ("query", query), ("key", key), ("value", value):
        check(name, x, None, [query.dtype], beside=query)
        if x.ndim < 2:
            raise ValueError(f"{name} must be [..., tokens, size], not {list(x.shape)}.")
    check("key", key, (*key.shape[:-1], query.shape[-1]))
    check("value", value, (*value.shape[:-2], key.shape[-2], "value size"))
    check("attn_mask", attn_mask, None, (torch.bool, *FLOATS), beside=query, optional=True)
    if dropout_p:
        raise ValueError(f"dropout_p must be 0, not {dropout_p}: these operators are for inference.")

    # Give all three the same number of dimensions, at least four, and find the sizes that they broadcast to.
    out_ndim = max(x.ndim for x in (query, key, value))
    q, k, v = (_with_leading_axes(x, max(4, out_ndim)) for x in (query, key, value))
    *batch, num_heads = (_broadcast_size(axis, q, k, v) for axis in range(q.ndim - 2))
    for name, x in ("key", k), ("value", v):
        kv_heads = x.shape[-3]
        grouped = enable_gqa and kv_heads and num_heads % kv_heads == 0
        _check_broadcast(name, x, (*batch, kv_heads if grouped else num_heads, *x.shape[-2:]))
    if k.shape[-3] != v.shape[-3]:
        k = k.repeat_interleave(num_heads // k.shape[-3], -3)
        v = v.repeat_interleave(num_heads // v.shape[-3], -3)
    if attn_mask is not None:
        mask_shape = (*batch, num_heads, q.shape[-2], k.shape[-2])
        _check_broadcast("attn_mask", attn_mask, mask_shape)
        attn_mask = attn_mask.expand(mask_shape).flatten(0, -4)

    q = _kernel_layout(q, batch, num_heads)
    k = _kernel_layout(k, batch, k.shape[-3])
    v = _kernel_layout(v, batch, v.shape[-3])
    scoring = _scoring(q, k, v, is_causal, scale, window=None, softcap=softcap, alibi_slopes=None, sinks=sinks)
    out = _batch_attention(q, k, v, attn_mask, sinks, scoring.scale, scoring.softcap, bool(is_causal)).transpose(1, 2)
    out_shape = (*batch, *out.shape[1:])
    return out.view(out_shape[-out_ndim:])


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    bias: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Result:
    """Attention for sequences that lie end to end in `q`, `k` and `v`, each [tokens, heads, head_dim].

    A sequence's last query has the position of its last key. `bias` broadcasts to
    [sequences, heads, most queries, most keys].
    """
    check("q", q, ("tokens", "heads", "size"), dense=1)
    check("k", k, ("keys", "kv heads", q.shape[2]), [q.dtype], beside=q, dense=1)
    check("v", v, (*k.shape[:2], "value size"), [q.dtype], beside=q, dense=1)
    check("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), INDICES, beside=q, dense=1)
    check("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, beside=q, dense=1)
    check("bias", bias, ("sequences", "heads", "queries", "keys"), (torch.bool, *FLOATS), beside=q, optional=True)
    if bias is not None:
        most_queries = len(q) if bias.shape[2] == 1 else bias.shape[2]
        most_keys = len(k) if bias.shape[3] == 1 else bias.shape[3]
        bias_shape = (len(cu_seqlens_q) - 1, q.shape[1], most_queries, most_keys)
        _check_broadcast("bias", bias, bias_shape)
        bias = bias.expand(bias_shape)
    q, k, v = (x[None] for x in (q, k, v))
    scoring = _scoring(q, k, v, causal, scale, window, softcap, alibi_slopes, sinks)
    sequences = Sequences(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    out, lse = _call_attention(q, k, v, sequences, scoring, bias)
    return (out[0], lse[0]) if return_lse else out[0]


def paged_attention(
    q: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    rows: Tensor | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Result:
    """Attention over a paged KV cache. `q` is [tokens, heads, head_dim].

    Each token is a sequence of its own, unless `cu_seqlens_q` groups them. Sequence s has `lengths[s]` tokens cached,
    of which its queries' own are the last, in the pages of `page_table[s]` or `page_table[rows[s]]`.

    The caches are [pages, page size, kv heads, head_dim], or any view of that shape. Or else the keys are
    [pages, kv heads, head_dim / x, page size, x], and the values are [pages, kv heads, head_dim, page size].
    """
    check("q", q, ("tokens", "heads", "size"), dense=1)
    k, v = cache_views(key_cache, value_cache, q)
    check("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), INDICES, beside=q, dense=1, optional=True)
    num_sequences = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    _check_pages(q, page_table, lengths, rows, num_sequences)
    axis = 1 if cu_seqlens_q is None else 0  # The kernel gets a batch of single tokens, or one entry of packed ones.
    q = q.unsqueeze(axis)
    scoring = _scoring(q, k, v, causal, scale, window, softcap, alibi_slopes, sinks)
    sequences = Sequences(cu_seqlens_q=cu_seqlens_q, page_table=page_table, slots=rows, context_lens=lengths)
    out, lse = _call_attention(q, k, v, sequences, scoring, bias=None)
    return (out.squeeze(axis), lse.squeeze(axis)) if return_lse else out.squeeze(axis)


def paged_latent_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latent_cache: Tensor,
    rope_cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    *,
    scale: float,
    rows: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Result:
    """MLA decode. Returns the weighted means of cached latents, for queries that have absorbed the keys' weights.

    The queries are [tokens, heads, channels], each token a sequence. The caches are [pages, page size, channels].
    """
    check("q_latent", q_latent, ("tokens", "heads", "rank"), dense=1)
    check("q_rope", q_rope, (*q_latent.shape[:2], "rope size"), [q_latent.dtype], beside=q_latent, dense=1)
    check_latent_caches(latent_cache, rope_cache, q_latent, q_rope)
    _check_pages(q_latent, page_table, lengths, rows, len(q_latent))
    _check_latent_layout("latent_cache", latent_cache, most_channels=512)
    _check_latent_layout("rope_cache", rope_cache, most_channels=64)
    if scale <= 0:
        raise ValueError(f"scale must be positive, not {scale}.")
    out, lse = _latent_attention(q_latent, q_rope, latent_cache, rope_cache, page_table, rows, lengths, float(scale))
    return (out, lse) if return_lse else out


def merge_attention(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Result:
    """Joins the outputs, [..., head_dim], and log-sum-exps, [...], of attention over two separate sets of keys."""
    check("a", a)
    for name, x, lse in ("a", a, a_lse), ("b", b, b_lse):
        check(name, x, a.shape or ("size",), [a.dtype], beside=a, dense=a.ndim)
        check(f"{name}_lse", lse, a.shape[:-1], [torch.float32], beside=a)
    return _merge_attention(a, a_lse, b, b_lse)


def _with_leading_axes(x: Tensor, ndim: int) -> Tensor:
    return x[(None,) * (ndim - x.ndim)]


def _broadcast_size(axis: int, *tensors: Tensor) -> int:
    """Returns the first size along `axis` that is not 1, or else 1."""
    for x in tensors:
        if x.shape[axis] != 1:
            return x.shape[axis]
    return 1


def _kernel_layout(x: Tensor, batch: list[int], num_heads: int) -> Tensor:
    """Takes torch's [..., heads, tokens, head_dim] to the kernel's [batch, tokens, heads, head_dim]."""
    if x.stride(-1) != 1:
        x = x.contiguous()
    return x.expand(*batch, num_heads, -1, -1).flatten(0, -4).transpose(1, 2)


def _check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    trailing_sizes = zip(x.shape[::-1], shape[::-1], strict=False)
    if x.ndim > len(shape) or any(size != 1 and size != wanted for size, wanted in trailing_sizes):
        raise ValueError(f"{name} must broadcast to {list(shape)}, and {list(x.shape)} does not.")


def _check_pages(q: Tensor, page_table: Tensor, lengths: Tensor, rows: Tensor | None, num_sequences: int) -> None:
    check("page_table", page_table, (num_sequences if rows is None else "rows", "pages"), INDICES, beside=q, dense=1)
    check("lengths", lengths, (num_sequences,), INDICES, beside=q, dense=1)
    check("rows", rows, (num_sequences,), INDICES, beside=q, dense=1, optional=True)


def _check_latent_layout(name: str, cache: Tensor, most_channels: int) -> None:
    num_pages, page_size, channels = cache.shape
    if page_size not in [2**n for n in range(16)] or not 0 < channels <= most_channels:
        raise ValueError(f"{name} must be [pages, a power of two, 1 to {most_channels}], not {list(cache.shape)}.")
    stride = slot_stride(cache)
    if stride * cache.itemsize % 16 or (num_pages > 1 and cache.stride(0) != page_size * stride):
        raise ValueError(f"{name} must have all its slots the same multiple of 16 bytes apart.")


def _scoring(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> Scoring:
    """Checks the arguments that all kinds of attention share. The tensors are as the kernel takes them."""
    num_heads, head_dim = q.shape[2:]
    kv_heads = k.shape[2]
    value_dim = v.shape[3]
    if num_heads and (not kv_heads or num_heads % kv_heads):
        raise ValueError(f"The queries' {num_heads} heads must be a multiple of the keys' {kv_heads}.")
    if not (0 < head_dim <= 512 and 0 < value_dim <= 512):
        raise ValueError(f"A head's size must be from 1 to 512, not {head_dim} for keys and {value_dim} for values.")
    check("alibi_slopes", alibi_slopes, (num_heads,), beside=q, dense=1, optional=True)
    check("sinks", sinks, (num_heads,), beside=q, dense=1, optional=True)
    for name, number in ("window", window), ("softcap", softcap):
        if number is not None and number <= 0:
            raise ValueError(f"{name} must be positive or None, not {number}.")
    max_distance = None if window is None else min(window - 1, 2**30)
    return Scoring(
        scale=head_dim**-0.5 if scale is None else float(scale),
        window_left=max_distance,
        window_right=0 if causal else max_distance,
        softcap=None if softcap is None else float(softcap),
        alibi_slopes=alibi_slopes,
        sinks=sinks,
    )


def _empty_result_like(q: Tensor, v: Tensor) -> Result:
    """Returns a result whose tokens and heads lie in memory in the same order as those of `q`."""
    if q.stride(1) > q.stride(2):
        return empty_result(q, v.shape[3])
    out, lse = empty_result(q.transpose(1, 2), v.shape[3])
    return out.transpose(1, 2), lse.transpose(1, 2)


def _is_aligned(x: Tensor) -> bool:
    return x.data_ptr() % 16 == 0 and all(stride and stride % 8 == 0 for stride in x.stride()[:3])


def _cudnn_is_faster(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """cuDNN plans anew for each shape, which only large ones repay. The tensors are as torch takes them.

    It gets no float mask, since it would take the least finite number for minus infinity.
    """
    if not q.is_cuda or device_info(q.device).capability < 90 or q.itemsize != 2:
        return False
    batch_size, num_heads, length, head_dim = q.shape
    aligned = all(_is_aligned(x) for x in (q, k, v))
    usual_shape = q.shape[2:] == k.shape[2:] == v.shape[2:] and head_dim in (64, 128)
    large = length >= 1024 or (length >= 128 and batch_size * num_heads * length**2 >= 2**25)
    mask_fits = mask is None or (mask.dtype == torch.bool and not causal and length % 8 == 0)
    if not (aligned and usual_shape and large and mask_fits):
        return False
    params = torch.backends.cuda.SDPAParams(q, k, v, None, 0.0, causal, True)
    return torch.backends.cuda.can_use_cudnn_attention(params)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a mask of bools into a bias. What was broadcast over the batch or the heads stays so."""
    if mask.stride(0) == 0:
        mask = mask[:1]
    if mask.stride(1) == 0:
        mask = mask[:, :1]
    return torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf).contiguous()


@operator(lambda q, k, v, *_: _empty_result_like(q, v)[0])
def _batch_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    causal: bool,
) -> Tensor:
    out, lse = _empty_result_like(q, v)
    if not out.numel():
        return out
    torch_layout = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    if sinks is None and softcap is None and scale > 0 and _cudnn_is_faster(*torch_layout, bias, causal):
        cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
        added = None if bias is None else _as_bias(bias, q.dtype)
        result: Tensor = cudnn(*torch_layout, added, False, 0.0, causal, False, scale=scale)[0].transpose(1, 2)
        return result if result.stride() == out.stride() else out.copy_(result)
    scoring = Scoring(scale, window_right=0 if causal else None, softcap=softcap, sinks=sinks, bias=bias, top_left=True)
    attend = choose(q, flash_attention, flash_attention_torch)
    attend(q, k, v, Sequences(), scoring, (out, lse))
    return out


def _call_attention(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scoring: Scoring, bias: Tensor | None
) -> Result:
    """Spreads the records out, since an operator takes only tensors and numbers, and takes them by position."""
    return _attention(
        q,
        k,
        v,
        sequences.cu_seqlens_q,
        sequences.cu_seqlens_k,
        sequences.page_table,
        sequences.slots,
        sequences.context_lens,
        bias,
        scoring.scale,
        scoring.window_left,
        scoring.window_right,
        scoring.softcap,
        scoring.alibi_slopes,
        scoring.sinks,
    )


@operator(lambda q, k, v, *_: empty_result(q, v.shape[3]))
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    page_table: Tensor | None,
    slots: Tensor | None,
    context_lens: Tensor | None,
    bias: Tensor | None,
    scale: float,
    window_left: int | None,
    window_right: int | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out = empty_result(q, v.shape[3])
    has_sequences = cu_seqlens_q is None or len(cu_seqlens_q) > 1
    if q.numel() and has_sequences:
        sequences = Sequences(
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            page_table=page_table,
            slots=slots,
            context_lens=context_lens,
        )
        scoring = Scoring(
            scale=scale,
            window_left=window_left,
            window_right=window_right,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            bias=bias,
        )
        attend = choose(q, flash_attention, flash_attention_torch)
        attend(q, k, v, sequences, scoring, out)
    return out


@operator(lambda q_latent, *_: empty_result(q_latent, q_latent.shape[2]))
def _latent_attention(
    q_latent: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    ropes: Tensor,
    page_table: Tensor,
    slots: Tensor | None,
    context_lens: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out = empty_result(q_latent, q_latent.shape[2])
    if q_latent.numel():
        attend = choose(q_latent, latent_paged, latent_paged_torch)
        attend(q_latent, q_rope, latents, ropes, page_table, slots, context_lens, scale, out)
    return out


@operator(lambda a, *_: empty_result(a, a.shape[-1]))
def _merge_attention(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    out = empty_result(a, a.shape[-1])
    if a.numel():
        merge = choose(a, merge_results, merge_results_torch)
        merge(out, (a, a_lse.contiguous()), (b, b_lse.contiguous()))
    return out
