"""Verifying drafts and committing some must equal plain decode of the kept tokens, one after another.

test_delta_net.py holds the reference of plain decode to transformers.
"""

from types import SimpleNamespace

import pytest
import torch

from hocket.kernels.gated_delta.commit import commit_delta, commit_delta_torch
from hocket.kernels.gated_delta.forward import delta_net, delta_net_torch
from hocket.kernels.gated_delta.layer import GatedDeltaWeights, State
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.workers.runners.batch import Batcher
from support.tensors import DEVICE, assert_close, exact, ints, on_gpu, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about what padding holds

KERNELS = delta_net, commit_delta
REFERENCES = delta_net_torch, commit_delta_torch
NUM_LAYERS = 2
NUM_REQUEST_SLOTS = 4
NUM_SLOTS = 5  # The last is a snapshot's, and has no log.
MAX_QUERIES = 16


def spec_of(key_heads, value_heads, key_dim, value_dim, conv_kernel_size):
    return GatedDeltaNetSpec(64, key_heads, value_heads, key_dim, value_dim, conv_kernel_size, interleaved=False)


def random_layer(spec, dtype):
    conv_weight = randn(spec.key_heads * spec.conv_channels, spec.conv_kernel_size, dtype=dtype, scale=0.5)
    a_log = torch.linspace(-5, 0, spec.value_heads, device=DEVICE)
    rates = torch.stack([a_log, randn(spec.value_heads, dtype=torch.float32)])
    return GatedDeltaWeights(conv_weight, rates, Norm(randn(spec.value_head_dim, dtype=dtype), 1e-6))


def nan_states(spec, dtype):
    """The states and the log of all layers, in the sizes that the spec gives."""
    shard = SimpleNamespace(key_heads=range(spec.key_heads))

    def allocate(tensor, *counts):
        own_dtype = torch.float32 if tensor.float32 else dtype
        return torch.full((NUM_LAYERS, *counts, *tensor.shape), torch.nan, dtype=own_dtype, device=DEVICE)

    conv, recurrent = (allocate(tensor, NUM_SLOTS) for tensor in spec.state_tensors(shard))
    log = [allocate(tensor, NUM_REQUEST_SLOTS, MAX_QUERIES) for tensor in spec.log_tensors(shard)]
    return State(conv, recurrent, log)


def step_of(positions, queries):
    """A step with that many tokens of each slot, from its position on, and then one request of padding."""
    batcher = Batcher(8, 256, 8, (32, 32), DEVICE)
    layout = batcher.layout_for_drafts(len(positions) + 1, queries, for_graph=False)
    batcher.load_drafts(layout, list(positions), list(positions.values()))
    batch = batcher.views(layout)
    return Tokens(batch.slots, batch.positions, None), batch.work


def decode_one_by_one(x, layer, state, slot, position):
    _, work = step_of({slot: position}, queries=1)
    results = []
    for index, token in enumerate(x.split(1)):
        tokens = Tokens(ints([slot]), ints([position + index]), None)
        results.append(delta_net_torch(token, layer, state, tokens, work))
    return torch.cat(results)


# Each step is its number of queries, and how many tokens each of the two requests keeps. A step of 1 is plain decode.
@pytest.mark.parametrize(
    ("kernels", "sizes", "steps", "dtype"),
    [
        (REFERENCES, (2, 6, 24, 20, 4), [(4, [2, 1]), (16, [16, 5]), (3, [1, 3]), (1, [1, 1])], torch.float32),
        (KERNELS, (2, 4, 24, 20, 4), [(3, [2, 1]), (2, [1, 2]), (1, [1, 1])], torch.float32),
        (KERNELS, (1, 1, 16, 40, 3), [(6, [6, 3])], torch.float32),
        (KERNELS, (1, 1, 16, 16, 6), [(9, [2, 9])], torch.float32),
        on_gpu(KERNELS, (16, 48, 128, 128, 4), [(4, [2, 1]), (4, [4, 3]), (1, [1, 1])], torch.bfloat16),
        on_gpu(KERNELS, (16, 48, 128, 128, 4), [(16, [16, 5]), (7, [1, 7])], torch.bfloat16),
    ],
)
def test_kept_tokens_count_as_in_plain_decode_and_rejected_ones_leave_no_trace(kernels, sizes, steps, dtype):
    forward, commit = kernels
    spec = spec_of(*sizes)
    layers = [random_layer(spec, dtype) for _ in range(NUM_LAYERS)]
    input_size = spec.key_heads * spec.conv_channels + spec.value_heads * (spec.value_head_dim + 2)
    positions = {3: 700, 1: 0}  # The second request starts from a state of NaN.
    states = nan_states(spec, dtype)
    states.conv[:, 3].normal_()
    states.recurrent[:, 3].normal_()
    expected_states = exact(states)

    for queries, counts in steps:
        tokens, work = step_of(positions, queries)
        for index, layer in enumerate(layers):
            x = randn(len(tokens.slots), input_size, dtype=dtype)
            x[tokens.slots < 0] = torch.nan
            got = forward(x, layer, states.of_layer(index), tokens, work)
            expected_state = expected_states.of_layer(index)
            for request, (slot, position) in enumerate(positions.items()):
                own = slice(request * queries, (request + 1) * queries)
                inputs = x[own].float()
                expected = decode_one_by_one(inputs, exact(layer), exact(expected_state), slot, position)
                assert_close(got[own], expected, dtype)
                decode_one_by_one(inputs[: counts[request]], exact(layer), expected_state, slot, position)
        if queries > 1:
            commit(states, ints([-1, *positions]), ints([1, *counts]))

        for slot, count in zip(list(positions), counts, strict=True):
            positions[slot] += count
            assert torch.equal(states.conv[:, slot].float(), expected_states.conv[:, slot])
            # The states are float32 whatever the model's dtype, and so is all that goes into them.
            by_head = states.recurrent[:, slot].flatten(0, 1)
            assert_close(by_head, expected_states.recurrent[:, slot].flatten(0, 1), torch.float32)
    for tensor in states.conv, states.recurrent, *states.log:
        idle_slots = [slot for slot in range(tensor.shape[1]) if slot not in positions]
        assert tensor[:, idle_slots].isnan().all()
