"""What the encoders call. tests/ops/test_attention.py has the rest of the same kernels."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from hocket.kernels.attention.flash import (
    span_attention,
    span_attention_torch,
    varlen_attention,
    varlen_attention_torch,
)
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.store import store_tokens, store_tokens_torch
from support.tensors import DEVICE, GPU, assert_close, every_dtype, ints, randn

HEADS, SIZE, REACH = (12, 64, 128) if GPU else (2, 16, 5)


def expected(q, k, v, relative):
    """The last query stands at the last key."""
    apart = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    bias = None if relative is None else relative.cpu()[None, :, apart.clamp(-REACH, REACH) + REACH]
    q, k, v = (x.float().cpu().transpose(0, 1)[None] for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, bias, scale=0.2)[0].transpose(0, 1)


@every_dtype
@pytest.mark.parametrize("biased", [False, True])
def test_packed_sequences_see_all_of_themselves_and_nothing_else(dtype, biased):
    lengths = [1, 64, 0, 300 if GPU else 37, 7, 0, 0]
    qkv, bounds = randn(sum(lengths) + 9, 3, HEADS, SIZE, dtype=dtype), [0, *itertools.accumulate(lengths)]
    qkv[-9:] = torch.nan
    relative = randn(HEADS, 2 * REACH + 1, dtype=torch.float32) if biased else None
    wanted = torch.cat([expected(*each.unbind(1), relative) for each in qkv[:-9].split(lengths) if len(each)])
    for attend in varlen_attention, varlen_attention_torch:
        assert_close(attend(*qkv.unbind(1), ints(bounds), 0.2, relative)[:-9].cpu(), wanted, dtype)


@every_dtype
@pytest.mark.parametrize("biased", [False, True])
def test_a_token_sees_its_span_of_what_was_stored(dtype, biased):
    qkv, table = randn(2, 91, 3, HEADS, SIZE, dtype=dtype), ints(torch.randperm(12)).view(2, 6)
    qkv[:, 90] = torch.nan
    tokens = Tokens(ints([0] * 90 + [-1] + [1] * 90 + [-1]), ints([*range(90), 0] * 2), table)
    relative = randn(HEADS, 2 * REACH + 1, dtype=torch.float32) if biased else None
    spans, q = [(1, 0, 90), (0, 70, 71), (1, 13, 67), (-1, 0, 5)], qkv[0, :4, 0]
    wanted = [expected(q[t, None], *qkv[row, a:b, 1:].unbind(1), relative) for t, (row, a, b) in enumerate(spans[:3])]
    for store, attend in (store_tokens, span_attention), (store_tokens_torch, span_attention_torch):
        keys, values = torch.full((2, 12, HEADS, 16, SIZE), torch.nan, dtype=dtype, device=DEVICE)
        store(*qkv.flatten(0, 1).unbind(1)[1:], Cache(keys, values), tokens)
        got = attend(q, keys, values, table, *map(ints, zip(*spans, strict=True)), 0.2, relative)
        assert_close(got[:3].cpu(), torch.cat(wanted), dtype)
