import itertools

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from hocket.kernels.gated_delta.forward import GatedDeltaWeights, State, delta_net, delta_net_torch
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.norm import Norm
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher
from support.tensors import DEVICE, assert_close, every_dtype, exact, on_gpu, randn

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about what padding holds


def step(requests, tile=32):
    """A padded step for requests of (row, cached, new) tokens."""
    batcher = Batcher(256, 2**14, 8, (tile, tile), DEVICE)
    batch = batcher.views(batcher.load(StepPlan(*map(list, zip(*requests, strict=True)), []), for_graph=True))
    return Tokens(batch.slots, batch.positions, None), batch.work


def scene(requests, sizes, dtype, width=4):
    """A layer, its state and a step's input. All slots are NaN but those of requests that have begun."""
    key_heads, heads, key, value = sizes
    channels, slots = 2 * key_heads * key + heads * value, max(row for row, _, _ in requests) + 2
    rates = torch.stack([torch.linspace(-5, 1, heads, device=DEVICE), randn(heads, dtype=torch.float32)])
    layer = GatedDeltaWeights(
        randn(channels, width, dtype=dtype, scale=0.5), rates, Norm(randn(value, dtype=dtype), 1e-6)
    )
    state = State(randn(slots, width - 1, channels, dtype=dtype), randn(slots, heads, key, value, dtype=torch.float32))
    for part in state.conv, state.recurrent:
        part[sorted(set(range(slots)) - {row for row, cached, _ in requests if cached})] = torch.nan
    return layer, state, randn(sum(new for _, _, new in requests), channels + heads * (value + 2), dtype=dtype)


def check(requests, layer, state, x, tile=32, at_least=0.0):
    (tokens, work), rows = step(requests, tile), [row for row, _, _ in requests]
    padded, reference = torch.cat([x, x.new_full((len(tokens.slots) - len(x), x.shape[1]), torch.nan)]), exact(state)
    expected = delta_net_torch(exact(padded), exact(layer), reference, tokens, work)[: len(x)]
    got = delta_net(padded, layer, state, tokens, work)[: len(x)]
    if x.itemsize == 2 and state.recurrent.shape[1] < 32:
        # Now and then a head's result nearly cancels, and its norm magnifies the rounding. Few heads do not hide that.
        assert_close(got[None], expected[None], x.dtype, 8 * torch.finfo(x.dtype).eps)
    else:
        assert_close(got, expected, x.dtype, at_least)
    assert_close(state.recurrent[rows].flatten(0, 1), reference.recurrent[rows].flatten(0, 1), x.dtype, at_least)
    assert torch.equal(state.conv[rows].float(), reference.conv[rows])
    others = sorted(set(range(len(state.recurrent))) - set(rows))
    assert all(part[others].isnan().all() for part in (state.conv, state.recurrent))


TINY, PUBLISHED = (1, 2, 24, 20), (16, 32, 128, 128)
MIXED = [(3, 0, 1), (0, 5, 2), (7, 900, 1), (5, 0, 19), (1, 0, 2), (8, 1, 33), (4, 1, 1)]
LONG = [(9, 0, 3000), *MIXED, (10, 77, 1025), *((11 + n, n * 50, 1 + n % 3 * n) for n in range(40))]


@every_dtype
@pytest.mark.parametrize(
    ("requests", "sizes", "tile"),
    [
        ([(1, 700, 1)], (2, 6, 16, 40), 32),
        ([(2, 0, 1), (0, 1, 1), (4, 300, 1)], (5, 10, 16, 20), 32),
        ([(1, 2, 3)], (2, 4, 16, 40), 64),
        (MIXED, TINY, 32),
        ([(1, 9, 97)], (1, 1, 16, 20), 128),
        on_gpu([(row, row * 7, 1) for row in range(100)], PUBLISHED, 64),
        on_gpu(LONG, PUBLISHED, 64),
        on_gpu(LONG, (16, 48, 128, 128), 128),
        on_gpu(MIXED, (1, 3, 128, 128), 32),
    ],
)
def test_kernels_equal_the_reference_and_leave_other_slots_alone(requests, sizes, tile, dtype):
    check(requests, *scene(requests, sizes, dtype), tile)


@pytest.mark.parametrize("width", [2, 6])
def test_convolutions_of_other_widths(width):
    requests = [(0, 0, 2), (2, 9, 1), (1, 9, 3)]
    check(requests, *scene(requests, (1, 1, 16, 20), torch.float32, width))


@pytest.mark.parametrize(
    ("hardship", "sizes", "dtype"),
    [
        ("strong decays", TINY, torch.float32),
        ("repeated keys", TINY, torch.float16),
        on_gpu("strong decays", PUBLISHED, torch.bfloat16),
        on_gpu("repeated keys", PUBLISHED, torch.bfloat16),
    ],
)
def test_chunks_stay_accurate(hardship, sizes, dtype):
    requests, (key_heads, heads, key, _) = [(0, 3, 64 if sizes == TINY else 300)], sizes
    layer, state, x = scene(requests, sizes, dtype)
    if hardship == "strong decays":
        x[:, -heads:] -= 4
        x[::7, -heads:] = 3000
    else:
        x[:, : 2 * key_heads * key] = x[0, :key].repeat(2 * key_heads)
        x[:, -2 * heads : -heads], x[:, -heads:] = 8, -12
    check(requests, layer, state, x, 64, 0 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("counts", [[150], [1, 1, 2, 70, 1, 75], [2, 64, 84]], ids=str)
@torch.no_grad()
def test_the_reference_equals_transformers_however_a_prompt_is_cut(counts):
    sizes = dict(num_key_heads=2, num_value_heads=6, key_head_dim=24, value_head_dim=20)
    config = Qwen3_5TextConfig(hidden_size=32, **{f"linear_{name}": size for name, size in sizes.items()})
    oracle, hidden = Qwen3_5GatedDeltaNet(config, 0), torch.randn(150, 32)
    oracle.A_log.uniform_(-5, 1), oracle.dt_bias.normal_(), oracle.norm.weight.normal_()
    x = torch.cat([getattr(oracle, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a")], 1).to(DEVICE)
    weights = oracle.conv1d.weight[:, 0], torch.stack([oracle.A_log, oracle.dt_bias]), oracle.norm.weight
    conv_weight, rates, gain = (weight.to(DEVICE) for weight in weights)
    layer = GatedDeltaWeights(conv_weight, rates, Norm(gain, config.rms_norm_eps))
    state = State(x.new_full((2, 3, len(conv_weight)), torch.nan), x.new_full((2, 6, 24, 20), torch.nan))
    got = [
        delta_net_torch(x[start:end], layer, state, *step([(1, start, end - start)]))[: end - start]
        for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]
    assert_close(oracle.out_proj(torch.cat(got).cpu()), oracle(hidden[None])[0], torch.float32)
