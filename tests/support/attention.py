"""Steps of attention on made-up caches, and the comparison of its kernels with their torch references."""

import torch

from hocket.kernels.attention.cascade import CascadeFinder
from hocket.kernels.attention.decode import decode_attention, decode_attention_torch
from hocket.kernels.attention.prefill import prefill_attention, prefill_attention_torch
from hocket.kernels.attention.work import (
    SPLIT_CONTEXT_LEN,
    SPLIT_COUNT,
    SPLIT_SLOT,
    prefix_tile_target,
    split_target,
    tile_sizes,
)
from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.runtime.protocol.worker_messages import NewSlot, Sampling, StepPlan
from hocket.workers.runners.batch import Batcher
from hocket.workers.runners.cascade import CascadePlanner
from support.tensors import DEVICE, assert_close, exact, ints, randn

HOLDERS = dict(fp8=torch.float8_e4m3fn, int8=torch.uint8, int4=torch.int16)


def poisoned_cache(pages, kv_heads, page, size, dtype, codes="auto auto", group=None):
    """All bits are set, which in every float is a NaN."""

    def full(width, dtype):
        shape = pages, kv_heads, page, width * dtype.itemsize
        return torch.full(shape, 255, dtype=torch.uint8, device=DEVICE).view(dtype)

    data = [full(size // 4 if code == "int4" else size, HOLDERS.get(code, dtype)) for code in codes.split()]
    scales = [full(2 * size // (group or size), torch.float16) if "int" in code else None for code in codes.split()]
    return Cache(*data, *scales)


def verifying_batch(batcher, requests):
    """A padded step that verifies drafts, for requests of (cached, new) tokens.

    As in an engine, the splits are planned for contexts that are too short, and their lengths are corrected later.
    """
    queries = requests[0][1]
    starts = ints([cached for cached, _ in requests])
    planned = (starts - queries + 1).clamp(min=0)
    layout = batcher.layout_for_drafts(len(requests), queries, for_graph=True)
    batcher.load_drafts(layout, range(len(requests)), planned.tolist())
    batch = batcher.views(layout)
    lag = starts - planned
    batch.positions[: len(requests) * queries] += lag.repeat_interleave(queries)
    splits = batch.work.splits
    is_used = splits[:, SPLIT_COUNT.value] > 0
    splits[:, SPLIT_CONTEXT_LEN.value] += is_used * lag[splits[:, SPLIT_SLOT.value]]
    return batch


def scene(
    requests, kv_heads, size, page, dtype, spare_pages=1, target=None, shared=(), heads=None, verifying=False, **held
):
    """A padded step for requests of (cached, new) tokens, on shuffled pages in which all else is NaN.

    Each of `shared` is a slice of the requests, and how many pages they all take from its first.
    """
    starts, counts = map(list, zip(*requests, strict=True))
    width, gpu_info = -(-max(map(sum, requests)) // page), device_info(DEVICE)
    table = spare_pages + torch.randperm(len(requests) * width, device=DEVICE).int().view(len(requests), width)
    cache = poisoned_cache(spare_pages + table.numel(), kv_heads, page, size, dtype, **held)
    for some, pages in shared:
        table[some, :pages] = table[some.start, :pages].clone()
    for row, request in enumerate(requests):
        at = torch.arange(sum(request), device=DEVICE)
        for side in cache.sides:
            store_heads_torch(
                randn(len(at), kv_heads, size, dtype=torch.float32), *side, table[row, at // page], at % page
            )
    tile, planner = tile_sizes(size, dtype.itemsize), None
    if shared:
        pages = CascadeFinder(heads // kv_heads, tile[1], target or prefix_tile_target(kv_heads, gpu_info), page, 1.5)
        planner = CascadePlanner(pages, len(requests), width * page)
    batcher = Batcher(256, 2**15, target or split_target(kv_heads, gpu_info), tile, DEVICE, cascade=planner)
    new = [NewSlot(row, [], 0, Sampling(), [pages]) for row, pages in enumerate(table.tolist())]
    step = StepPlan(list(range(len(requests))), starts, counts, [], new)
    batch = verifying_batch(batcher, requests) if verifying else batcher.views(batcher.load(step, for_graph=True))
    return cache, Tokens(batch.slots, batch.positions, table), batch.work


def check(requests, heads, kv_heads, size, page, window, dtype, sinks=False, causal=True, **settings):
    cache, tokens, work = scene(requests, kv_heads, size, page, dtype, heads=heads, **settings)
    work = work._replace(causal=causal)
    q = randn(len(tokens.slots), heads + 2, size, dtype=dtype, scale=2)[:, :heads]
    got, live = q.new_full(q.shape, torch.nan), tokens.slots >= 0
    expected, sinks = exact(got), randn(heads, dtype=torch.float32) + 4 if sinks else None
    for kernel, reference in (prefill_attention, prefill_attention_torch), (decode_attention, decode_attention_torch):
        kernel(q, cache, tokens, work, size**-0.5, window, got, sinks)
        reference(exact(q), cache, tokens, work, size**-0.5, window, expected, sinks)
    assert_close(got[live], expected[live], dtype)
    return work
