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
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
    is_causal: bool = False, *, scale: float | None = None, enable_gqa: bool = False,
    softcap: float | None = None, sinks: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """As torch's, without dropout. A query that sees no key gets zeros."""
    check("query", query)
    if (kind := query.device.type) != "meta" and torch.is_autocast_enabled(kind):
        query, key, value = (x.to(torch.get_autocast_dtype(kind)) for x in (query, key, value))
    for name, x in ("query", query), ("key", key), ("value", value):
        check(name, x, None, [query.dtype], beside=query)
        if x.ndim < 2:
            raise ValueError(f"{name} must be [..., tokens, size], not {list(x.shape)}.")
    check("key", key, (*key.shape[:-1], query.shape[-1]))
    check("value", value, (*value.shape[:-2], key.shape[-2], "value size"))
    check("attn_mask", attn_mask, None, (torch.bool, *FLOATS), beside=query, optional=True)
    if dropout_p:
        raise ValueError(f"dropout_p must be 0, not {dropout_p}: these operators are for inference.")

    dims = max(x.ndim for x in (query, key, value))
    q, k, v = (x[(None,) * (max(4, dims) - x.ndim)] for x in (query, key, value))
    sizes = [[x.shape[axis] for x in (q, k, v) if x.shape[axis] != 1] for axis in range(q.ndim - 2)]
    *batch, heads = (each[0] if each else 1 for each in sizes)
    for name, x in ("key", k), ("value", v):
        grouped = enable_gqa and x.shape[-3] and heads % x.shape[-3] == 0
        _check_broadcast(name, x, (*batch, x.shape[-3] if grouped else heads, *x.shape[-2:]))
    if k.shape[-3] != v.shape[-3]:
        k, v = (x.repeat_interleave(heads // x.shape[-3], -3) for x in (k, v))
    if attn_mask is not None:
        shape = *batch, heads, q.shape[-2], k.shape[-2]
        _check_broadcast("attn_mask", attn_mask, shape)
        attn_mask = attn_mask.expand(shape).flatten(0, -4)
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    q, k, v = (x.expand(*batch, heads if i == 0 else -1, -1, -1).flatten(0, -4) for i, x in enumerate((q, k, v)))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    scoring = _scoring(q, k, v, is_causal, scale, None, softcap, None, sinks)
    out = _batch_attention(q, k, v, attn_mask, sinks, scoring.scale, scoring.softcap, bool(is_causal)).transpose(1, 2)
    return out.view((*batch, *out.shape[1:])[-dims:])


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, causal: bool = False,
    scale: float | None = None, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None, bias: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | Result:  # fmt: skip
    """For sequences that lie end to end in `q`, `k` and `v`, each [tokens, heads, size]. A sequence's last query stands
    at its last key. `bias` broadcasts to [sequences, heads, most queries, most keys]."""
    check("q", q, ("tokens", "heads", "size"), dense=1)
    check("k", k, ("keys", "kv heads", q.shape[2]), [q.dtype], beside=q, dense=1)
    check("v", v, (*k.shape[:2], "value size"), [q.dtype], beside=q, dense=1)
    check("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), INDICES, beside=q, dense=1)
    check("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, beside=q, dense=1)
    check("bias", bias, ("sequences", "heads", "queries", "keys"), (torch.bool, *FLOATS), beside=q, optional=True)
    if bias is not None:
        queries, keys = (len(x) if n == 1 else n for n, x in zip(bias.shape[2:], (q, k), strict=True))
        shape = len(cu_seqlens_q) - 1, q.shape[1], queries, keys
        _check_broadcast("bias", bias, shape)
        bias = bias.expand(shape)
    q, k, v = q[None], k[None], v[None]
    scoring = _scoring(q, k, v, causal, scale, window, softcap, alibi_slopes, sinks)
    out, lse = _attention(q, k, v, cu_seqlens_q, cu_seqlens_k, None, None, None, bias, *scoring[:6])
    return (out[0], lse[0]) if return_lse else out[0]


def paged_attention(
    q: Tensor, key_cache: Tensor, value_cache: Tensor, page_table: Tensor, lengths: Tensor, *,
    cu_seqlens_q: Tensor | None = None, rows: Tensor | None = None, causal: bool = True,
    scale: float | None = None, window: int | None = None, softcap: float | None = None,
    alibi_slopes: Tensor | None = None, sinks: Tensor | None = None, return_lse: bool = False,
) -> Tensor | Result:  # fmt: skip
    """Each token of `q` [tokens, heads, size] is a sequence, unless `cu_seqlens_q` groups them. Sequence s has
    `lengths[s]` tokens cached, its queries' own last, in the pages of `page_table[s]` or `page_table[rows[s]]`.

    The caches are [pages, page size, kv heads, size], or any view of that shape. Or else the keys are
    [pages, kv heads, size / x, page size, x], and the values [pages, kv heads, size, page size].
    """
    check("q", q, ("tokens", "heads", "size"), dense=1)
    k, v = cache_views(key_cache, value_cache, q)
    check("cu_seqlens_q", cu_seqlens_q, ("sequences + 1",), INDICES, beside=q, dense=1, optional=True)
    _check_pages(q, page_table, lengths, rows, len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1)
    axis = 1 if cu_seqlens_q is None else 0
    q = q.unsqueeze(axis)
    scoring = _scoring(q, k, v, causal, scale, window, softcap, alibi_slopes, sinks)
    out, lse = _attention(q, k, v, cu_seqlens_q, None, page_table, rows, lengths, None, *scoring[:6])
    return (out.squeeze(axis), lse.squeeze(axis)) if return_lse else out.squeeze(axis)


def paged_latent_attention(
    q_latent: Tensor, q_rope: Tensor, latent_cache: Tensor, rope_cache: Tensor, page_table: Tensor, lengths: Tensor, *,
    scale: float, rows: Tensor | None = None, return_lse: bool = False,
) -> Tensor | Result:  # fmt: skip
    """The weighted means of cached latents, for queries that have absorbed the weights that make keys of those. The
    queries are [tokens, heads, size], each a sequence, and the caches [pages, page size, size]."""
    check("q_latent", q_latent, ("tokens", "heads", "rank"), dense=1)
    check("q_rope", q_rope, (*q_latent.shape[:2], "rope size"), [q_latent.dtype], beside=q_latent, dense=1)
    check_latent_caches(latent_cache, rope_cache, q_latent, q_rope)
    _check_pages(q_latent, page_table, lengths, rows, len(q_latent))
    for name, x, most in ("latent_cache", latent_cache, 512), ("rope_cache", rope_cache, 64):
        pages, page_size, size = x.shape
        if page_size not in [2**n for n in range(16)] or not 0 < size <= most:
            raise ValueError(f"{name} must be [pages, a power of two, 1 to {most}], not {list(x.shape)}.")
        if slot_stride(x) * x.itemsize % 16 or (pages > 1 and x.stride(0) != page_size * slot_stride(x)):
            raise ValueError(f"{name} must have all its slots the same multiple of 16 bytes apart.")
    if scale <= 0:
        raise ValueError(f"scale must be positive, not {scale}.")
    out, lse = _latent_attention(q_latent, q_rope, latent_cache, rope_cache, page_table, rows, lengths, float(scale))
    return (out, lse) if return_lse else out


def merge_attention(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Result:
    """The result and log-sum-exp of attention over two sets of keys, from those over each: [..., size] and [...]."""
    check("a", a)
    for name, x, lse in ("a", a, a_lse), ("b", b, b_lse):
        check(name, x, a.shape or ("size",), [a.dtype], beside=a, dense=a.ndim)
        check(f"{name}_lse", lse, a.shape[:-1], [torch.float32], beside=a)
    return _merge_attention(a, a_lse, b, b_lse)


def _check_broadcast(name: str, x: Tensor, shape: tuple[int, ...]) -> None:
    if x.ndim > len(shape) or any(n != 1 and n != m for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to {list(shape)}, and {list(x.shape)} does not.")


def _check_pages(q: Tensor, page_table: Tensor, lengths: Tensor, rows: Tensor | None, sequences: int) -> None:
    check("page_table", page_table, (sequences if rows is None else "rows", "pages"), INDICES, beside=q, dense=1)
    check("lengths", lengths, (sequences,), INDICES, beside=q, dense=1)
    check("rows", rows, (sequences,), INDICES, beside=q, dense=1, optional=True)


def _scoring(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float | None, window: int | None, softcap: float | None,
    alibi_slopes: Tensor | None, sinks: Tensor | None,
) -> Scoring:  # fmt: skip
    """Checks what all kinds of attention share. The tensors are as the kernel takes them."""
    (heads, size), kv_heads = q.shape[2:], k.shape[2]
    if heads and (not kv_heads or heads % kv_heads):
        raise ValueError(f"The queries' {heads} heads must be a multiple of the keys' {kv_heads}.")
    if not (0 < size <= 512 and 0 < v.shape[3] <= 512):
        raise ValueError(f"A head's size must be from 1 to 512, not {size} for keys and {v.shape[3]} for values.")
    for name, x in ("alibi_slopes", alibi_slopes), ("sinks", sinks):
        check(name, x, (heads,), beside=q, dense=1, optional=True)
    for name, number in ("window", window), ("softcap", softcap):
        if number is not None and number <= 0:
            raise ValueError(f"{name} must be positive or None, not {number}.")
    max_distance, cap = None if window is None else min(window - 1, 2**30), None if softcap is None else float(softcap)
    return Scoring(
        size**-0.5 if scale is None else float(scale),
        max_distance,
        0 if causal else max_distance,
        cap,
        alibi_slopes,
        sinks,
    )


def _laid_out_as(q: Tensor, v: Tensor) -> Result:
    if q.stride(1) > q.stride(2):
        return empty_result(q, v.shape[3])
    out, lse = empty_result(q.transpose(1, 2), v.shape[3])
    return out.transpose(1, 2), lse.transpose(1, 2)


def _cudnn_is_faster(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """It plans anew for each shape, which only large ones repay. The tensors are as torch takes them.

    It gets no float mask, since it would take the least finite number for minus infinity.
    """
    if not q.is_cuda or device_info(q.device).capability < 90 or q.itemsize != 2:
        return False
    aligned = all(x.data_ptr() % 16 == 0 and all(n and n % 8 == 0 for n in x.stride()[:3]) for x in (q, k, v))
    (batch, heads, length, size), cuda = q.shape, torch.backends.cuda
    usual = aligned and q.shape[2:] == k.shape[2:] == v.shape[2:] and size in (64, 128)
    large = length >= 1024 or (length >= 128 and batch * heads * length**2 >= 2**25)
    maskable = mask is None or (mask.dtype == torch.bool and not causal and length % 8 == 0)
    wanted = usual and large and maskable
    return wanted and cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, causal, True))


def _as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What was broadcast over the batch or the heads stays so."""
    mask = mask[: None if mask.stride(0) else 1, : None if mask.stride(1) else 1]
    return torch.where(mask, mask.new_zeros((), dtype=dtype), -torch.inf).contiguous()


@operator(lambda q, k, v, *_: _laid_out_as(q, v)[0])
def _batch_attention(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, scale: float, cap: float | None,
    causal: bool,
) -> Tensor:  # fmt: skip
    out, lse = _laid_out_as(q, v)
    if not out.numel():
        return out
    by_head = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    if sinks is None and cap is None and scale > 0 and _cudnn_is_faster(*by_head, bias, causal):
        cudnn = torch.ops.aten._scaled_dot_product_cudnn_attention
        added = None if bias is None else _as_bias(bias, q.dtype)
        result: Tensor = cudnn(*by_head, added, False, 0.0, causal, False, scale=scale)[0].transpose(1, 2)
        return result if result.stride() == out.stride() else out.copy_(result)
    scoring = Scoring(scale, window_right=0 if causal else None, softcap=cap, sinks=sinks, bias=bias, top_left=True)
    choose(q, flash_attention, flash_attention_torch)(q, k, v, Sequences(), scoring, (out, lse))
    return out


@operator(lambda q, k, v, *_: empty_result(q, v.shape[3]))
def _attention(
    q: Tensor, k: Tensor, v: Tensor, query_bounds: Tensor | None, key_bounds: Tensor | None, table: Tensor | None,
    rows: Tensor | None, stops: Tensor | None, bias: Tensor | None,
    scale: float, behind: int | None, ahead: int | None, cap: float | None, slopes: Tensor | None, sinks: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out, where = empty_result(q, v.shape[3]), Sequences(query_bounds, key_bounds, table, rows, None, stops)
    if q.numel() and (query_bounds is None or len(query_bounds) > 1):
        scoring = Scoring(scale, behind, ahead, cap, slopes, sinks, None, bias)
        choose(q, flash_attention, flash_attention_torch)(q, k, v, where, scoring, out)
    return out


@operator(lambda q, *_: empty_result(q, q.shape[2]))
def _latent_attention(
    q: Tensor, turned: Tensor, latents: Tensor, ropes: Tensor, table: Tensor, rows: Tensor | None, stops: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out = empty_result(q, q.shape[2])
    if q.numel():
        choose(q, latent_paged, latent_paged_torch)(q, turned, latents, ropes, table, rows, stops, scale, out)
    return out


@operator(lambda a, *_: empty_result(a, a.shape[-1]))
def _merge_attention(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> tuple[Tensor, Tensor]:
    out = empty_result(a, a.shape[-1])
    if a.numel():
        choose(a, merge_results, merge_results_torch)(out, (a, a_lse.contiguous()), (b, b_lse.contiguous()))
    return out
