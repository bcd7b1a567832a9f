"""DeepSeek's multi-head latent attention. The cache's keys are the latents, and its values the turned rope keys.

Cached tokens are attended to as they lie: a query absorbs the weights that would make keys of them, and only its
weighted sum of latents is made into a value. That takes 3.4 times the operations, so the tokens of a prompt's chunk
see each other through real keys and values, which no 8-bit cache has rounded.
"""

import torch
import torch.nn.functional as F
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
    """Two programs for each multiprocessor, of up to 32 heads each."""
    return max(1, 2 * gpu_info.multiprocessors // -(-heads // 32))


def latent_tile_sizes(itemsize: int) -> tuple[int, int]:
    return (64, 128) if itemsize == 2 else (32, 32)


def latent_attention(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> Tensor:
    """Caches `kv` [tokens, rank + rope size] and attends with `q` [tokens, heads * (nope size + rope size)], neither
    normalized nor turned yet. Returns [tokens, heads * value size]."""
    out = q.new_empty(len(q), len(layer.up) * layer.value_size)
    fresh, absorbed = store_and_absorb(q, kv, layer, cache, tokens, work)
    if len(work.splits):
        latent_decode(q, absorbed, layer, cache, tokens, work)
        project_values(absorbed, layer, tokens, work, out)
    if len(work.tiles):
        latent_prefill(q, fresh, layer, cache, tokens, work, out)
    return out


def _absorbed_torch(q: Tensor, turned: Tensor, seen: Tensor, layer: MLAWeights) -> Tensor:
    """The queries, [tokens, heads, size], belong to the last of `seen` [keys, rank + rope size]."""
    (heads, rank, nope, _, _), places = layer.sizes, torch.arange(len(seen), device=q.device)
    queries = torch.cat([q.transpose(0, 1) @ layer.up[:, :nope], turned.transpose(0, 1)], 2)
    keys, results = seen[None, None], []
    for some, positions in zip(queries.split(64, 1), places[-len(q) :].split(64), strict=True):
        visible = (places <= positions[:, None]).repeat(heads, 1)
        sums = F.scaled_dot_product_attention(some.flatten(0, 1)[None, None], keys, keys, visible, scale=layer.scale)
        results.append(sums[0, 0, :, :rank].unflatten(0, (heads, -1)) @ layer.up[:, nope:].mT)
    return torch.cat(results, 1)


def _expanded_torch(q: Tensor, turned: Tensor, seen: Tensor, layer: MLAWeights) -> Tensor:
    heads, rank, nope, rope, value = layer.sizes
    k, v = (seen[:, :rank] @ layer.up.mT).split([nope, value], 2)
    q, k = torch.cat([q, turned], 2).transpose(0, 1), torch.cat([k, seen[:, rank:].expand(heads, -1, -1)], 2)
    # With heads of unequal sizes, torch would hold all scores at once.
    q, k, v = (F.pad(x, (0, max(nope + rope, value) - x.shape[2]))[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale)[0, :, :, :value]


def latent_attention_torch(
    q: Tensor, kv: Tensor, layer: MLAWeights, cache: Cache, tokens: Tokens, work: AttentionWork
) -> Tensor:
    """Ignores `work`, so comparing it with the kernels checks that too."""
    (heads, rank, nope, _, value), page_size, live = layer.sizes, cache.shape[2], tokens.slots >= 0
    q, angles, positions = q.unflatten(1, (heads, -1)), layer.angles[tokens.positions], tokens.positions[live]
    q, turned = q[:, :, :nope], turned_torch(q[:, :, nope:], angles[:, None], layer.interleaved)
    new = rms_norm_torch(kv[:, :rank].float(), layer.norm), turned_torch(kv[:, rank:], angles, layer.interleaved)
    pages = tokens.page_table[tokens.slots[live], positions // page_size]
    for x, side in zip(new, cache.sides, strict=True):
        store_heads_torch(x[live, None], *side, pages, positions % page_size)
    fresh, out = torch.cat(new, 1).to(q.dtype), q.new_zeros(len(q), heads, value)
    for row in tokens.slots[live].unique().tolist():
        mine = (tokens.slots == row).nonzero()[:, 0]
        cached = torch.arange(int(tokens.positions[mine[0]]) + (len(mine) == 1), device=q.device)
        where = tokens.page_table[row, cached // page_size], cached % page_size
        seen = torch.cat([load_heads_torch(*side, *where)[:, 0].to(q.dtype) for side in cache.sides], 1)
        seen = torch.cat([seen, fresh[mine]]) if len(mine) > 1 else seen
        attend = _absorbed_torch if len(cached) else _expanded_torch
        out[mine] = attend(q[mine], turned[mine], seen, layer).transpose(0, 1)
    return out.flatten(1)
