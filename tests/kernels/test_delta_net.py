import itertools

import pytest
import torch
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet, Qwen3_5TextConfig

from hocket.kernels.delta_net import DeltaNet, State, delta_net_twin
from hocket.kernels.norm import Norm
from hocket.kernels.paging import Tokens
from hocket.runtime.engine.worker_messages import StepPlan
from hocket.workers.batch import Batcher
from support.tensors import DEVICE, assert_close


def step(requests, tile=32):
    """A padded step for requests of (row, cached, new) tokens."""
    batcher = Batcher(256, 2**14, 8, (tile, tile), DEVICE)
    batch = batcher.views(batcher.load(StepPlan(*map(list, zip(*requests, strict=True)), []), for_graph=True))
    return Tokens(batch.rows, batch.positions, None), batch.work


@pytest.mark.parametrize("counts", [[150], [1, 1, 2, 70, 1, 75], [2, 64, 84]], ids=str)
@torch.no_grad()
def test_the_twin_equals_transformers_however_a_prompt_is_cut(counts):
    sizes = dict(num_key_heads=2, num_value_heads=6, key_head_dim=24, value_head_dim=20)
    config = Qwen3_5TextConfig(hidden_size=32, **{f"linear_{name}": size for name, size in sizes.items()})
    oracle, hidden = Qwen3_5GatedDeltaNet(config, 0), torch.randn(150, 32)
    oracle.A_log.uniform_(-5, 1), oracle.dt_bias.normal_(), oracle.norm.weight.normal_()
    x = torch.cat([getattr(oracle, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "b", "a")], 1).to(DEVICE)
    weights = oracle.conv1d.weight[:, 0], torch.stack([oracle.A_log, oracle.dt_bias]), oracle.norm.weight
    taps, rates, gain = (weight.to(DEVICE) for weight in weights)
    layer = DeltaNet(taps, rates, Norm(gain, config.rms_norm_eps))
    state = State(x.new_full((2, 3, len(taps)), torch.nan), x.new_full((2, 6, 24, 20), torch.nan))
    got = [
        delta_net_twin(x[start:end], layer, state, *step([(1, start, end - start)]))[: end - start]
        for start, end in itertools.pairwise([0, *itertools.accumulate(counts)])
    ]
    assert_close(oracle.out_proj(torch.cat(got).cpu()), oracle(hidden[None])[0], torch.float32)
