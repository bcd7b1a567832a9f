"""The kernels at the shapes of Qwen3 models, in bfloat16, replayed from a CUDA graph on data that outgrows L2."""

from collections.abc import Iterator
from typing import NamedTuple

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
from hocket.launch.bench.kernels.graph_timing import DEVICE, Measurement, figure_of, random_tensor, seconds_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.model.cache_layout import CacheFormat
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.kv_cache.allocation import cache_tensors
from hocket.workers.runners.batch import Batcher

NUM_HEADS = 32
NUM_KV_HEADS = 8
HEAD_DIM = 128
PAGE_SIZE = EngineOptions.page_size
BEYOND_L2_BYTES = 2**29  # Kernels go through copies of their data up to this size, so that none is served from L2.


class AttentionStep(NamedTuple):
    """A step of equal requests. `context_len` includes the `query_len` new tokens."""

    num_requests: int
    query_len: int
    context_len: int

    @property
    def is_decode(self) -> bool:
        return self.query_len == 1

    @property
    def name(self) -> str:
        phase = "decode" if self.is_decode else "prefill"
        return f"{phase} {self.num_requests} x {self.context_len}"

    def plan(self) -> StepPlan:
        slots = list(range(self.num_requests))
        num_computed_tokens = [self.context_len - self.query_len] * self.num_requests
        query_lens = [self.query_len] * self.num_requests
        return StepPlan(slots, num_computed_tokens, query_lens, [])


ATTENTION_STEPS = [
    AttentionStep(num_requests=1, query_len=1, context_len=1024),
    AttentionStep(num_requests=1, query_len=1, context_len=32768),
    AttentionStep(num_requests=16, query_len=1, context_len=1024),
    AttentionStep(num_requests=64, query_len=1, context_len=4096),
    AttentionStep(num_requests=256, query_len=1, context_len=1024),
    AttentionStep(num_requests=8, query_len=1024, context_len=1024),
    AttentionStep(num_requests=1, query_len=8192, context_len=8192),
]
# These are the (outputs, inputs) of every layer's QKV, output, gate and up, and down projections.
MATRIX_SHAPES = {
    "qwen3-8b": 36 * [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)],
    "qwen3-0.6b": 28 * [(4096, 1024), (1024, 2048), (6144, 1024), (1024, 3072)],
}


def shuffled_page_table(num_pages: int, num_requests: int) -> torch.Tensor:
    return torch.randperm(num_pages, device=DEVICE).int().view(num_requests, -1)


def _random_cache(cache_format: CacheFormat, num_pages: int) -> Cache:
    tensors = cache_tensors(cache_format, (num_pages, NUM_KV_HEADS, PAGE_SIZE, HEAD_DIM), torch.bfloat16, DEVICE)
    cache = Cache(*tensors)  # type: ignore[arg-type]
    positions = torch.arange(num_pages * PAGE_SIZE, device=DEVICE)
    for keys_or_values in cache.sides:
        x = torch.randn(len(positions), NUM_KV_HEADS, HEAD_DIM, device=DEVICE)
        store_heads_torch(x, *keys_or_values, positions // PAGE_SIZE, positions % PAGE_SIZE)
    return cache


def measure_attention(step: AttentionStep, cache_format: CacheFormat) -> Measurement:
    num_query_tokens = step.num_requests * step.query_len
    num_context_tokens = step.num_requests * step.context_len
    num_pages = num_context_tokens // PAGE_SIZE
    cache_bytes = num_context_tokens * NUM_KV_HEADS * cache_format.head_bytes((HEAD_DIM, HEAD_DIM), 2)
    num_copies = min(16, max(1, BEYOND_L2_BYTES // cache_bytes))
    caches = [_random_cache(cache_format, num_pages) for _ in range(num_copies)]

    target = split_target(NUM_KV_HEADS, device_info(DEVICE))
    batcher = Batcher(step.num_requests, num_query_tokens, target, tile_sizes(HEAD_DIM, 2), DEVICE)
    batch = batcher.views(batcher.load(step.plan(), for_graph=step.is_decode))
    tokens = Tokens(batch.slots, batch.positions, shuffled_page_table(num_pages, step.num_requests))
    q, out = random_tensor(2, num_query_tokens, NUM_HEADS, HEAD_DIM)
    kernel = decode_attention if step.is_decode else prefill_attention

    def run() -> None:
        for cache in caches:
            kernel(q, cache, tokens, batch.work, HEAD_DIM**-0.5, None, out)

    mean_keys_per_query = step.context_len - step.query_len / 2
    return Measurement(
        seconds=seconds_of(run) / num_copies,
        num_bytes=cache_bytes,
        flops=4 * num_query_tokens * NUM_HEADS * HEAD_DIM * mean_keys_per_query,
    )


def _measure_experts(num_tokens: int) -> Measurement:
    """Times the MoE of Qwen3-30B-A3B, from given routes to the weighted sum."""
    num_experts = 128
    top_k = 8
    hidden_size = 2048
    intermediate_size = 768
    router = Linear(random_tensor(num_experts, hidden_size))
    local_experts = range(num_experts)
    layers = []
    for _ in range(4):
        gate_up = random_tensor(num_experts, 2 * intermediate_size, hidden_size, scale=0.02)
        down = random_tensor(num_experts, hidden_size, intermediate_size, scale=0.02)
        layers.append(Experts(router, [gate_up], [down], local_experts, top_k, True, "silu"))

    x = random_tensor(num_tokens, hidden_size)
    slots = torch.zeros(num_tokens, dtype=torch.int32, device=DEVICE)
    router_logits = torch.rand(num_tokens, num_experts, device=DEVICE)
    routes = route(router_logits, slots, top_k, True, local_experts)
    kernel = follow_each_route if num_tokens == 1 else follow_grouped_routes

    weights_per_expert = 3 * hidden_size * intermediate_size
    return Measurement(
        seconds=seconds_of(lambda: [kernel(x, layer, routes) for layer in layers]) / len(layers),
        num_bytes=2 * weights_per_expert * len(routes.experts.unique()),
        flops=2 * weights_per_expert * num_tokens * top_k,
    )


def _measure_gemvs(shapes: list[tuple[int, int]]) -> Measurement:
    layers = [Linear(random_tensor(outputs, inputs, scale=inputs**-0.5)) for outputs, inputs in shapes]
    x = random_tensor(1, max(max(shape) for shape in shapes))
    num_weights = sum(outputs * inputs for outputs, inputs in shapes)
    seconds = seconds_of(lambda: [gemv(x[:, : layer.weight.shape[1]], layer) for layer in layers])
    return Measurement(seconds=seconds, num_bytes=2 * num_weights, flops=2 * num_weights)


def measure_kernels(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for step in ATTENTION_STEPS:
        yield figure_of(hardware, "paged attention", step.name, measure_attention(step, CacheFormat()))
    for num_tokens in (1, 16, 256, 8192):
        yield figure_of(hardware, "experts", f"batch {num_tokens}", _measure_experts(num_tokens))
    for model, shapes in MATRIX_SHAPES.items():
        yield figure_of(hardware, "all layers' GEMVs", model, _measure_gemvs(shapes))
