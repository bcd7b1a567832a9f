"""A gated delta-net layer at the shapes of Qwen3-Next, without its projections, on states that outgrow L2."""

from collections.abc import Iterator

import torch

from hocket.kernels.attention.work import split_target
from hocket.kernels.device.info import device_info
from hocket.kernels.gated_delta.forward import GatedDeltaWeights, State, delta_net
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.launch.bench.kernels.graph_timing import DEVICE, Measurement, figure_of, random_tensor, seconds_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.planning.hardware import Hardware
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher

NUM_KEY_HEADS = 16
NUM_VALUE_HEADS = 32
HEAD_DIM = 128
CONV_KERNEL_SIZE = 4
TILE_SIZE = 64
NUM_ATTENTION_KV_HEADS = 2  # A batch is laid out for the model's attention layers too.
# Each step is given as its requests' numbers of new tokens.
STEPS = {
    "decode 1": [1],
    "decode 16": [1] * 16,
    "decode 256": [1] * 256,
    "prefill 1 x 512": [512],
    "prefill 8 x 1024": [1024] * 8,
    "prefill 1 x 8192": [8192],
    "decode 64, prefill 448": [1] * 64 + [448],
}


def _measure_step(query_lens: list[int]) -> Measurement:
    num_requests = len(query_lens)
    target = split_target(NUM_ATTENTION_KV_HEADS, device_info(DEVICE))
    batcher = Batcher(256, 8192, target, (TILE_SIZE, TILE_SIZE), DEVICE)
    num_computed_tokens = [64] * num_requests
    step = StepPlan(list(range(num_requests)), num_computed_tokens, query_lens, [])
    batch = batcher.views(batcher.load(step, for_graph=True))
    no_page_table = batch.slots.new_empty(0, 0)
    tokens = Tokens(batch.slots, batch.positions, no_page_table)

    conv_channels = (2 * NUM_KEY_HEADS + NUM_VALUE_HEADS) * HEAD_DIM  # The convolution covers q, k and v.
    weights = GatedDeltaWeights(
        random_tensor(conv_channels, CONV_KERNEL_SIZE),
        random_tensor(2, NUM_VALUE_HEADS).float(),
        Norm(random_tensor(HEAD_DIM), 1e-6),
    )
    # After q, k and v, a token has an output gate and two scalars for each value head.
    input_width = conv_channels + NUM_VALUE_HEADS * (HEAD_DIM + 2)
    x = random_tensor(len(batch.slots), input_width)

    def random_state() -> State:
        recurrent_state = torch.randn(num_requests, NUM_VALUE_HEADS, HEAD_DIM, HEAD_DIM, device=DEVICE)
        conv_state = random_tensor(num_requests, CONV_KERNEL_SIZE - 1, conv_channels)
        return State(conv_state, recurrent_state)

    # Each float32 state is read and written. Each bfloat16 token is read, and its output is written.
    state_bytes = 2 * 4 * num_requests * NUM_VALUE_HEADS * HEAD_DIM**2
    token_bytes = 2 * sum(query_lens) * (input_width + NUM_VALUE_HEADS * HEAD_DIM)
    num_bytes = state_bytes + token_bytes
    states = [random_state() for _ in range(max(2, 2**28 // num_bytes))]
    seconds = seconds_of(lambda: [delta_net(x, weights, state, tokens, batch.work) for state in states])
    return Measurement(seconds=seconds / len(states), num_bytes=num_bytes, flops=0)


def measure_delta(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    for workload, query_lens in STEPS.items():
        yield figure_of(hardware, "delta net", workload, _measure_step(query_lens))
