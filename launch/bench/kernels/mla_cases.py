"""A whole MLA layer at DeepSeek's shapes, from the cache write to the values."""

from collections.abc import Iterator

import torch

from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.layout import CODES, Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.mla.forward import MLAWeights, latent_attention, latent_split_target, latent_tile_sizes
from hocket.kernels.norm import Norm
from hocket.launch.bench.kernels.graph_timing import DEVICE, Measurement, figure_of, random_tensor, seconds_of
from hocket.launch.bench.kernels.kernel_cases import BEYOND_L2_BYTES, PAGE_SIZE, AttentionStep, shuffled_page_table
from hocket.launch.bench.report.report import Figure
from hocket.runtime.planning.hardware import Hardware
from hocket.workers.runners.batch import Batcher

KV_LORA_RANK = 512
NOPE_DIM = 128
ROPE_DIM = 64
V_HEAD_DIM = 128
SCALE_GROUP_SIZE = 128
# Each case has the number of heads, the dtype of the cached latents, and the step.
CASES = [
    (16, torch.bfloat16, AttentionStep(num_requests=1, query_len=1, context_len=1024)),
    (16, torch.bfloat16, AttentionStep(num_requests=1, query_len=1, context_len=32768)),
    (16, torch.bfloat16, AttentionStep(num_requests=64, query_len=1, context_len=4096)),
    (16, torch.bfloat16, AttentionStep(num_requests=256, query_len=1, context_len=1024)),
    (16, torch.float8_e4m3fn, AttentionStep(num_requests=64, query_len=1, context_len=4096)),
    (16, torch.uint8, AttentionStep(num_requests=64, query_len=1, context_len=4096)),
    (128, torch.bfloat16, AttentionStep(num_requests=64, query_len=1, context_len=4096)),
    (16, torch.bfloat16, AttentionStep(num_requests=8, query_len=1024, context_len=1024)),
    (16, torch.bfloat16, AttentionStep(num_requests=1, query_len=8192, context_len=8192)),
    (16, torch.bfloat16, AttentionStep(num_requests=1, query_len=2048, context_len=8192)),
]


def _random_cache(dtype: torch.dtype, num_pages: int) -> Cache:
    # An int8 cache has two float16 numbers for each group of channels.
    scales_width = 2 * KV_LORA_RANK // SCALE_GROUP_SIZE
    scales = torch.empty(num_pages, 1, PAGE_SIZE, scales_width, dtype=torch.float16, device=DEVICE)
    latents = torch.empty(num_pages, 1, PAGE_SIZE, KV_LORA_RANK, dtype=dtype, device=DEVICE)
    rope_keys = random_tensor(num_pages, 1, PAGE_SIZE, ROPE_DIM)
    cache = Cache(latents, rope_keys, scales if dtype == torch.uint8 else None)

    positions = torch.arange(num_pages * PAGE_SIZE, device=DEVICE)
    values = random_tensor(len(positions), 1, KV_LORA_RANK).float()
    store_heads_torch(values, *cache.sides[0], positions // PAGE_SIZE, positions % PAGE_SIZE)
    return cache


def _measure_step(num_heads: int, cache_dtype: torch.dtype, step: AttentionStep) -> Measurement:
    num_query_tokens = step.num_requests * step.query_len
    num_context_tokens = step.num_requests * step.context_len
    num_pages = num_context_tokens // PAGE_SIZE
    bytes_per_token = KV_LORA_RANK * cache_dtype.itemsize + 2 * ROPE_DIM
    if cache_dtype == torch.uint8:
        bytes_per_token += 4 * KV_LORA_RANK // SCALE_GROUP_SIZE
    cache_bytes = num_context_tokens * bytes_per_token

    norm = Norm(random_tensor(KV_LORA_RANK), 1e-6)
    cos_sin = random_tensor(step.context_len, ROPE_DIM, scale=0.7).float()
    softmax_scale = (NOPE_DIM + ROPE_DIM) ** -0.5
    layers = []
    for _ in range(min(16, max(2, BEYOND_L2_BYTES // cache_bytes))):
        kv_up = random_tensor(num_heads, NOPE_DIM + V_HEAD_DIM, KV_LORA_RANK, scale=KV_LORA_RANK**-0.5)
        weights = MLAWeights(norm, cos_sin, kv_up, V_HEAD_DIM, softmax_scale, True)
        layers.append((weights, _random_cache(cache_dtype, num_pages)))

    target = latent_split_target(num_heads, device_info(DEVICE))
    batcher = Batcher(step.num_requests, num_query_tokens, target, latent_tile_sizes(2), DEVICE)
    batch = batcher.views(batcher.load(step.plan(), for_graph=step.is_decode))
    tokens = Tokens(batch.slots, batch.positions, shuffled_page_table(num_pages, step.num_requests))
    q = random_tensor(len(batch.slots), num_heads * (NOPE_DIM + ROPE_DIM))
    kv = random_tensor(len(batch.slots), KV_LORA_RANK + ROPE_DIM)
    seconds = seconds_of(
        lambda: [latent_attention(q, kv, weights, cache, tokens, batch.work) for weights, cache in layers]
    )

    # These count the multiply-adds of one query and head. Cached tokens are attended as latents, and new ones expanded.
    cached_work = (step.context_len - step.query_len) * (2 * KV_LORA_RANK + ROPE_DIM)
    new_work = step.query_len / 2 * (NOPE_DIM + ROPE_DIM + V_HEAD_DIM)
    num_up_weights = num_heads * (NOPE_DIM + V_HEAD_DIM) * KV_LORA_RANK
    return Measurement(
        seconds=seconds / len(layers),
        num_bytes=cache_bytes + 2 * num_up_weights,
        flops=2 * num_query_tokens * (num_heads * (cached_work + new_work) + num_up_weights),
    )


def measure_latent(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for num_heads, cache_dtype, step in CASES:
        subject = f"latent attention, {num_heads} heads, {CODES.get(cache_dtype, 'bfloat16')}"
        workload = step.name
        if 1 < step.query_len < step.context_len:
            workload += f", {step.context_len - step.query_len} cached"
        yield figure_of(hardware, subject, workload, _measure_step(num_heads, cache_dtype, step))
