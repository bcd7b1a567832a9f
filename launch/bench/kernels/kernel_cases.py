"""The kernels at the shapes of Qwen3 models, in bfloat16, replayed from a CUDA graph on data that outgrows L2."""

from collections.abc import Iterator

import torch

from hocket.kernels.attention.decode import decode_attention
from hocket.kernels.attention.prefill import prefill_attention
from hocket.kernels.attention.work import split_target, tile_sizes
from hocket.kernels.device.info import device_info
from hocket.kernels.gemm.linear import Linear, gemv
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.moe.experts import Experts
from hocket.kernels.moe.gemv import follow_each_route
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import route
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.model.cache_layout import CacheFormat
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.kv_cache.allocation import cache_tensors
from hocket.workers.runners.batch import Batcher

Case = tuple[float, float, float]  # seconds; the fewest bytes to read; the fewest operations
HEADS, KV_HEADS, SIZE = 32, 8, 128
ATTENTION = [
    (1, 1, 1024),
    (1, 1, 32768),
    (16, 1, 1024),
    (64, 1, 4096),
    (256, 1, 1024),
    (8, 1024, 1024),
    (1, 8192, 8192),
]
LAYERS = {
    "qwen3-8b": 36 * [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "qwen3-0.6b": 28 * [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
}


def _random_cache(held: CacheFormat, pages: int) -> Cache:
    tensors = cache_tensors(held, (pages, KV_HEADS, EngineOptions.page_size, SIZE), torch.bfloat16, DEVICE)
    cache, tokens = Cache(*tensors), torch.arange(pages * EngineOptions.page_size, device=DEVICE)  # type: ignore[arg-type]
    for side in cache.sides:
        x = torch.randn(len(tokens), KV_HEADS, SIZE, device=DEVICE)
        store_heads_torch(x, *side, tokens // EngineOptions.page_size, tokens % EngineOptions.page_size)
    return cache


def _attention(requests: int, new: int, context: int, held: CacheFormat) -> Case:
    page, cached = EngineOptions.page_size, requests * context * KV_HEADS * held.head_bytes((SIZE, SIZE), 2)
    pages, copies = requests * context // page, min(16, max(1, 2**29 // cached))
    caches = [_random_cache(held, pages) for _ in range(copies)]
    batcher = Batcher(
        requests, requests * new, split_target(KV_HEADS, device_info(DEVICE)), tile_sizes(SIZE, 2), DEVICE
    )
    plan = StepPlan(list(range(requests)), [context - new] * requests, [new] * requests, [])
    batch = batcher.views(batcher.load(plan, for_graph=new == 1))
    tokens = Tokens(batch.slots, batch.positions, torch.randperm(pages, device=DEVICE).int().view(requests, -1))
    q, out = random_tensor(2, requests * new, HEADS, SIZE)
    kernel = decode_attention if new == 1 else prefill_attention

    def run() -> None:
        for cache in caches:
            kernel(q, cache, tokens, batch.work, SIZE**-0.5, None, out)

    return seconds_of(run) / copies, cached, 4 * requests * HEADS * SIZE * new * (context - new / 2)


def _experts(tokens: int) -> Case:
    """From given routes to the weighted sum."""
    count, top_k, hidden, inner = 128, 8, 2048, 768
    router, held = Linear(random_tensor(count, hidden)), range(count)
    shapes = (count, 2 * inner, hidden), (count, hidden, inner)
    matrices = ([random_tensor(*shape, scale=0.02) for shape in shapes] for _ in range(4))
    layers = [Experts(router, [up], [down], held, top_k, True, "silu") for up, down in matrices]
    x, rows = random_tensor(tokens, hidden), torch.zeros(tokens, dtype=torch.int32, device=DEVICE)
    routes = route(torch.rand(tokens, count, device=DEVICE), rows, top_k, True, held)
    follow = follow_each_route if tokens == 1 else follow_grouped_routes
    seconds = seconds_of(lambda: [follow(x, layer, routes) for layer in layers]) / len(layers)
    weights = 3 * hidden * inner
    return seconds, 2 * weights * len(routes.experts.unique()), 2 * weights * tokens * top_k


def _gemvs(shapes: list[tuple[int, int]]) -> Case:
    layers = [Linear(random_tensor(*shape, scale=shape[1] ** -0.5)) for shape in shapes]
    x, weights = random_tensor(1, max(map(max, shapes))), sum(rows * depth for rows, depth in shapes)
    seconds = seconds_of(lambda: [gemv(x[:, : layer.weight.shape[1]], layer) for layer in layers])
    return seconds, 2 * weights, 2 * weights


def figure_of(hardware: Hardware, subject: str, workload: str, case: Case) -> Figure:
    seconds, read, operations = case
    least = max(read / (hardware.bandwidth or torch.inf), operations / (hardware.flops or torch.inf))
    return Figure(subject, workload, seconds * 1e6, "µs", least * 1e6 or None)


def attention_case(
    hardware: Hardware, subject: str, requests: int, new: int, context: int, held: CacheFormat
) -> Figure:
    workload = f"{'decode' if new == 1 else 'prefill'} {requests} x {context}"
    return figure_of(hardware, subject, workload, _attention(requests, new, context, held))


def measure_kernels(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for case in ATTENTION:
        yield attention_case(hardware, "paged attention", *case, CacheFormat())
    for tokens in (1, 16, 256, 8192):
        yield figure_of(hardware, "experts", f"batch {tokens}", _experts(tokens))
    for model, shapes in LAYERS.items():
        yield figure_of(hardware, "all layers' GEMVs", model, _gemvs(shapes))
