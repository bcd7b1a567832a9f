"""DeepSeek's multi-head latent attention (MLA). The cache's keys are the latents, and its values are the RoPE keys.

Cached tokens are attended to as latents: a query absorbs the weights that would make keys of them, and only its
weighted mean of latents is made into a value. That takes 3.4 times the operations, so the tokens of a prompt's chunk
see each other through expanded keys and values, which no 8-bit cache has rounded.
"""

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from hocket.kernels.attention.work import AttentionWork
from hocket.kernels.device.info import DeviceInfo
from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.mla.decode import latent_decode
from hocket.kernels.mla.layer import MLAWeights, turned_torch
from hocket.kernels.mla.prefill import latent_prefill
from hocket.kernels.mla.projections import project_values, store_and_absorb
from hocket.kernels.norm import rms_norm_torch


def latent_split_target(heads: int, gpu_info: DeviceInfo) -> int:
    """Returns how many splits fill the GPU, with two programs of up to 32 heads on each multiprocessor."""
    programs_per_split: int = triton.cdiv(heads, 32)
    return max(1, 2 * gpu_info.multiprocessors // programs_per_split)


def latent_tile_sizes(itemsize: int) -> tuple[int, int]:
    """Returns the number of queries in a prefill tile, for short contexts and for long ones."""
    return (64, 128) if itemsize == 2 else (32, 32)


def latent_attention(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> Tensor:
    """Caches `kv` [tokens, rank + rope_dim], and attends with `q` [tokens, heads * (nope_dim + rope_dim)].

    Neither has had its norm or RoPE yet. Returns [tokens, heads * value_dim]. If `work` is empty, `q` is not read.
    """
    num_heads = len(layer.up)
    out = q.new_empty(len(q), num_heads * layer.value_size)
    new_kv, absorbed = store_and_absorb(q, kv, layer, cache, tokens, work)
    if len(work.splits):
        latent_decode(q, absorbed, layer, cache, tokens, work)
        project_values(absorbed, layer, tokens, work, out)
    if len(work.tiles):
        latent_prefill(q, new_kv, layer, cache, tokens, work, out)
    return out


def _absorbed_torch(q_nope: Tensor, q_rope: Tensor, context: Tensor, layer: MLAWeights) -> Tensor:
    """Attends with absorbed queries, and returns [heads, tokens, value_dim].

    The queries are [tokens, heads, channels], and belong to the last tokens of `context` [keys, rank + rope_dim].
    """
    num_heads, rank, nope_dim, _, _ = layer.sizes
    key_up = layer.up[:, :nope_dim]
    value_up = layer.up[:, nope_dim:]
    queries = torch.cat([q_nope.transpose(0, 1) @ key_up, q_rope.transpose(0, 1)], 2)
    keys = context[None, None]
    key_positions = torch.arange(len(context), device=context.device)
    query_positions = key_positions[-len(q_nope) :]
    results = []
    for block, positions in zip(queries.split(64, 1), query_positions.split(64), strict=True):
        # All heads see the same keys, so they go to torch as more queries of one head.
        visible = (key_positions <= positions[:, None]).repeat(num_heads, 1)
        means = F.scaled_dot_product_attention(block.flatten(0, 1)[None, None], keys, keys, visible, scale=layer.scale)
        latent_means = means[0, 0, :, :rank].unflatten(0, (num_heads, -1))
        results.append(latent_means @ value_up.mT)
    return torch.cat(results, 1)


def _expanded_torch(q_nope: Tensor, q_rope: Tensor, context: Tensor, layer: MLAWeights) -> Tensor:
    """Gives the result of `_absorbed_torch` through expanded keys and values, if the queries are the whole context."""
    num_heads, rank, nope_dim, rope_dim, value_dim = layer.sizes
    k_nope, v = (context[:, :rank] @ layer.up.mT).split([nope_dim, value_dim], 2)
    k_rope = context[:, rank:].expand(num_heads, -1, -1)
    q = torch.cat([q_nope, q_rope], 2).transpose(0, 1)
    k = torch.cat([k_nope, k_rope], 2)
    # With heads of unequal sizes, torch would hold all scores at once.
    padded_dim = max(nope_dim + rope_dim, value_dim)
    q, k, v = (F.pad(x, (0, padded_dim - x.shape[2]))[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale)[0, :, :, :value_dim]


def latent_attention_torch(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> Tensor:
    """This reference reads no row of the work tables, so comparing it with the kernels checks those too."""
    num_heads, rank, nope_dim, _, value_dim = layer.sizes
    page_size = cache.shape[2]
    angles = layer.angles[tokens.positions]
    latents = rms_norm_torch(kv[:, :rank].float(), layer.norm)
    k_rope = turned_torch(kv[:, rank:], angles, layer.interleaved)

    is_token = tokens.slots >= 0
    positions = tokens.positions[is_token]
    pages = tokens.page_table[tokens.slots[is_token], positions // page_size]
    store_heads_torch(latents[is_token, None], cache.keys, cache.key_scales, pages, positions % page_size)
    store_heads_torch(k_rope[is_token, None], cache.values, cache.value_scales, pages, positions % page_size)

    out = q.new_zeros(len(q), num_heads, value_dim)
    if work.is_empty:
        return out.flatten(1)

    q = q.unflatten(1, (num_heads, -1))
    q_nope = q[:, :, :nope_dim]
    q_rope = turned_torch(q[:, :, nope_dim:], angles[:, None], layer.interleaved)
    new_kv = torch.cat([latents, k_rope], 1).to(q.dtype)
    for slot in tokens.slots[is_token].unique().tolist():
        chunk = (tokens.slots == slot).nonzero()[:, 0]
        is_decode = len(chunk) == work.queries
        # As in the kernels, decoding tokens read themselves back from the cache, and a prompt's chunk does not.
        first_position = int(tokens.positions[chunk[0]])
        num_cached = first_position + len(chunk) if is_decode else first_position
        cached = torch.arange(num_cached, device=q.device)
        pages = tokens.page_table[slot, cached // page_size]
        sides = [load_heads_torch(data, scales, pages, cached % page_size) for data, scales in cache.sides]
        context = torch.cat([side[:, 0].to(q.dtype) for side in sides], 1)
        if not is_decode:
            context = torch.cat([context, new_kv[chunk]])
        attend = _absorbed_torch if num_cached else _expanded_torch
        out[chunk] = attend(q_nope[chunk], q_rope[chunk], context, layer).transpose(0, 1)
    return out.flatten(1)
