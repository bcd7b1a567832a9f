"""The kernels before a drafter's layer and after its head."""

import pytest
import torch
import torch.nn.functional as F

from hocket.kernels.norm import Norm
from hocket.kernels.speculation.join import norm_and_join, norm_and_join_torch
from hocket.kernels.speculation.spread import spread_logits, spread_logits_torch
from support.tensors import DEVICE, assert_close, every_dtype, exact, randn


@every_dtype
@pytest.mark.parametrize(("width", "overwrite"), [(72, False), (5120, True)])
def test_an_embedding_and_a_state_are_normalized_and_joined_as_by_torch(width, overwrite, dtype):
    embedded, states = randn(3, width, dtype=dtype), randn(3, width, dtype=dtype, scale=5)
    first, second = Norm(randn(width, dtype=dtype), 0.1), Norm(randn(width, dtype=dtype), 2.0)
    halves = [
        F.rms_norm(exact(x), [width], exact(norm.weight), norm.eps) for x, norm in ((embedded, first), (states, second))
    ]
    for kernel in (norm_and_join, norm_and_join_torch):
        own_states = states.clone()
        assert_close(kernel(embedded, first, own_states, second, overwrite), torch.cat(halves, 1), dtype)
        assert_close(own_states, halves[1] if overwrite else states, dtype)


def test_logits_are_spread_over_the_targets_vocabulary():
    logits = randn(2, 704, dtype=torch.float32)[:, :700]  # Gathered logits end in padding.
    token_ids = torch.randperm(2500, device=DEVICE)[:700]
    draft_ids = torch.full((2500,), -1, dtype=torch.int32, device=DEVICE)
    draft_ids[token_ids] = torch.arange(700, dtype=torch.int32, device=DEVICE)
    expected = torch.full((2, 2500), -torch.inf, device=DEVICE)
    expected[:, token_ids] = logits
    for kernel in (spread_logits, spread_logits_torch):
        assert torch.equal(kernel(logits, draft_ids), expected)
