"""A gated delta-net layer at the shapes of Qwen3-Next, without its projections, on states that outgrow L2."""

from collections.abc import Callable, Iterator

import torch

from hocket.kernels.attention.work import split_target
from hocket.kernels.device.info import device_info
from hocket.kernels.gated_delta.forward import GatedDeltaWeights, State, delta_net
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.kernels.kernel_cases import Case, figure_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher

KEY_HEADS, HEADS, SIZE, WIDTH, TILE, KV_HEADS = 16, 32, 128, 4, 64, 2
STEPS = {  # each request's new tokens
    "decode 1": [1],
    "decode 16": [1] * 16,
    "decode 256": [1] * 256,
    "prefill 1 x 512": [512],
    "prefill 8 x 1024": [1024] * 8,
    "prefill 1 x 8192": [8192],
    "decode 64, prefill 448": [1] * 64 + [448],
}


def _delta(counts: list[int]) -> Case:
    requests, channels = len(counts), (2 * KEY_HEADS + HEADS) * SIZE
    batcher = Batcher(256, 8192, split_target(KV_HEADS, device_info(DEVICE)), (TILE, TILE), DEVICE)
    batch = batcher.views(batcher.load(StepPlan(list(range(requests)), [64] * requests, counts, []), for_graph=True))
    tokens = Tokens(batch.slots, batch.positions, batch.slots.new_empty(0, 0))
    layer = GatedDeltaWeights(
        random_tensor(channels, WIDTH), random_tensor(2, HEADS).float(), Norm(random_tensor(SIZE), 1e-6)
    )
    x = random_tensor(len(batch.slots), channels + HEADS * (SIZE + 2))

    def call() -> Callable[[], object]:
        memory = torch.randn(requests, HEADS, SIZE, SIZE, device=DEVICE)
        state = State(random_tensor(requests, WIDTH - 1, channels), memory)
        return lambda: delta_net(x, layer, state, tokens, batch.work)

    moved = 8 * requests * HEADS * SIZE**2 + 2 * sum(counts) * (x.shape[1] + HEADS * SIZE)
    layers = [call() for _ in range(max(2, 2**28 // moved))]  # which differ in their states
    return seconds_of(lambda: [run() for run in layers]) / len(layers), moved, 0


def measure_delta(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for workload, counts in STEPS.items():
        yield figure_of(hardware, "delta net", workload, _delta(counts))
