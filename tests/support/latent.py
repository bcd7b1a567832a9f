"""Steps of MLA on made-up caches, and the comparison of its kernels with their torch reference."""

import torch

from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.mla.forward import (
    MLAWeights,
    latent_attention,
    latent_attention_torch,
    latent_split_target,
    latent_tile_sizes,
)
from hocket.kernels.norm import Norm
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher
from support.attention import poisoned_cache, verifying_batch
from support.tensors import DEVICE, assert_close, exact, randn

TINY, PUBLISHED = (40, 24, 8, 20), (512, 128, 64, 128)  # rank, nope size, rope size, value size


def empty_cache(requests, rank, rope, page, dtype, code="auto", group=None):
    """On shuffled pages, of which the first belongs to no request."""
    width = -(-max(map(sum, requests)) // page)
    table = 1 + torch.randperm(len(requests) * width, device=DEVICE).int().view(len(requests), width)
    latents = poisoned_cache(1 + table.numel(), 1, page, rank, dtype, f"{code} auto", group)
    return latents._replace(values=poisoned_cache(1 + table.numel(), 1, page, rope, dtype).keys), table


def step(requests, table, heads, dtype, target=None, verifying=False):
    """Padded, for requests of (cached, new) tokens."""
    starts, counts = map(list, zip(*requests, strict=True))
    target = target or latent_split_target(heads, device_info(DEVICE))
    batcher = Batcher(256, 2**15, target, latent_tile_sizes(dtype.itemsize), DEVICE)
    plan = StepPlan(list(range(len(requests))), starts, counts, [])
    batch = verifying_batch(batcher, requests) if verifying else batcher.views(batcher.load(plan, for_graph=True))
    return Tokens(batch.slots, batch.positions, table), batch.work


def contents(cache):
    pages, _, page, _ = cache.shape
    slots = torch.arange(pages * page, device=DEVICE)
    return [load_heads_torch(*side, slots // page, slots % page).float() for side in cache.sides]


def check(requests, heads, sizes, page, dtype, code="auto", group=None, interleaved=True, emptied=False, **settings):
    rank, nope, rope, value = sizes
    cache, table = empty_cache(requests, rank, rope, page, dtype, code, group)
    for row, (cached, _) in enumerate(requests):
        at = torch.arange(cached, device=DEVICE)
        for side, size in zip(cache.sides, (rank, rope), strict=True):
            store_heads_torch(randn(cached, 1, size, dtype=torch.float32), *side, table[row, at // page], at % page)
    tokens, work = step(requests, table, heads, dtype, **settings)
    turns = randn(max(map(sum, requests)), rope // 2, dtype=torch.float32, scale=3)
    layer = MLAWeights(
        Norm(1 + randn(rank, dtype=dtype, scale=0.1), 1e-6), torch.cat([turns.cos(), turns.sin()], 1),
        randn(heads, nope + value, rank, dtype=dtype, scale=rank**-0.5), value, (nope + rope) ** -0.5, interleaved,
    )  # fmt: skip
    both, live = (
        randn(len(tokens.slots), heads * (nope + rope) + rank + rope, dtype=dtype, scale=1.5),
        tokens.slots >= 0,
    )
    both[~live] = torch.nan
    q, kv = both.split([heads * (nope + rope), rank + rope], 1)
    reference = Cache(*(x if x is None else x.clone() for x in cache))
    expected = latent_attention_torch(exact(q), exact(kv), exact(layer), reference, tokens, work)
    got = latent_attention(q, kv, layer, cache, tokens, work.emptied() if emptied else work)
    # On a GPU the norm's last bit differs, and now and then a code with it.
    slack = 2e-2 if cache.quantized and DEVICE.type == "cuda" else 0
    if not emptied:
        assert_close(got[live], expected[live], dtype, slack)
    for stored, wanted in zip(contents(cache), contents(reference), strict=True):
        assert torch.equal(stored.isnan(), wanted.isnan())
        assert_close(stored.nan_to_num(), wanted.nan_to_num(), dtype, slack)
