"""A whole layer of latent attention at DeepSeek's shapes, from the cache write to the values."""

from collections.abc import Iterator

import torch

from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.layout import CODES, Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.mla.forward import MLAWeights, latent_attention, latent_split_target, latent_tile_sizes
from hocket.kernels.norm import Norm
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.kernels.kernel_cases import Case, figure_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.options import EngineOptions
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher

RANK, NOPE, ROPE, VALUE, GROUP = 512, 128, 64, 128, 128
CASES = [  # heads, the latents' dtype, requests, new tokens of each, context
    (16, torch.bfloat16, 1, 1, 1024),
    (16, torch.bfloat16, 1, 1, 32768),
    (16, torch.bfloat16, 64, 1, 4096),
    (16, torch.bfloat16, 256, 1, 1024),
    (16, torch.float8_e4m3fn, 64, 1, 4096),
    (16, torch.uint8, 64, 1, 4096),
    (128, torch.bfloat16, 64, 1, 4096),
    (16, torch.bfloat16, 8, 1024, 1024),
    (16, torch.bfloat16, 1, 8192, 8192),
    (16, torch.bfloat16, 1, 2048, 8192),
]


def _random_cache(held: torch.dtype, pages: int) -> Cache:
    page = EngineOptions.page_size
    scales = torch.empty(pages, 1, page, 2 * RANK // GROUP, dtype=torch.float16, device=DEVICE)
    latents, slots = scales.new_empty(pages, 1, page, RANK, dtype=held), torch.arange(pages * page, device=DEVICE)
    cache = Cache(latents, random_tensor(pages, 1, page, ROPE), scales if held == torch.uint8 else None)
    store_heads_torch(random_tensor(len(slots), 1, RANK).float(), *cache.sides[0], slots // page, slots % page)
    return cache


def _latent(heads: int, held: torch.dtype, requests: int, new: int, context: int) -> Case:
    pages, weights = requests * context // EngineOptions.page_size, heads * (NOPE + VALUE) * RANK
    read = requests * context * (RANK * held.itemsize + 2 * ROPE + (held == torch.uint8) * 4 * RANK // GROUP)
    norm, angles = Norm(random_tensor(RANK), 1e-6), random_tensor(context, ROPE, scale=0.7).float()
    ups = (random_tensor(heads, NOPE + VALUE, RANK, scale=RANK**-0.5) for _ in range(min(16, max(2, 2**29 // read))))
    layers = [
        (MLAWeights(norm, angles, up, VALUE, (NOPE + ROPE) ** -0.5, True), _random_cache(held, pages)) for up in ups
    ]
    target = latent_split_target(heads, device_info(DEVICE))
    batcher = Batcher(requests, requests * new, target, latent_tile_sizes(2), DEVICE)
    plan = StepPlan(list(range(requests)), [context - new] * requests, [new] * requests, [])
    batch = batcher.views(batcher.load(plan, for_graph=new == 1))
    tokens = Tokens(batch.slots, batch.positions, torch.randperm(pages, device=DEVICE).int().view(requests, -1))
    q, kv = random_tensor(len(batch.slots), heads * (NOPE + ROPE)), random_tensor(len(batch.slots), RANK + ROPE)
    seconds = seconds_of(lambda: [latent_attention(q, kv, *layer, tokens, batch.work) for layer in layers])
    each_head = (context - new) * (2 * RANK + ROPE) + new / 2 * (NOPE + ROPE + VALUE)
    return seconds / len(layers), read + 2 * weights, 2 * requests * new * (heads * each_head + weights)


def measure_latent(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for heads, held, requests, new, context in CASES:
        subject = f"latent attention, {heads} heads, {CODES.get(held, 'bfloat16')}"
        workload = f"{'decode' if new == 1 else 'prefill'} {requests} x {context}"
        workload += f", {context - new} cached" if 1 < new < context else ""
        yield figure_of(hardware, subject, workload, _latent(heads, held, requests, new, context))
