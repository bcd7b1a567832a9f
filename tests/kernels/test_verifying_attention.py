"""Decode attention with several queries for each request, as in a step that verifies drafts."""

import pytest
import torch

from hocket.kernels.attention.decode import decode_attention_torch
from support import attention, latent
from support.tensors import assert_close, every_dtype, on_gpu, randn

SIXTEEN = [100 + index * 7919 % 1900 for index in range(16)]


def requests_of(cached, queries):
    return [(num_cached, queries) for num_cached in cached]


# In the first case, the first queries see no key of the last split.
@every_dtype
@pytest.mark.parametrize(
    ("cached", "queries", "heads", "kv_heads", "window", "codes", "causal"),
    [
        ([190], 5, 3, 1, None, "auto auto", True),
        ([0, 150, 30], 3, 4, 2, 21, "auto auto", True),
        ([140], 16, 5, 1, 7, "auto auto", True),
        ([0, 126, 30], 4, 2, 1, None, "auto auto", False),
        ([140], 7, 2, 1, 3, "auto auto", False),
        ([0, 158, 30], 2, 2, 1, None, "fp8 fp8", True),
        ([140], 7, 6, 2, 21, "int8 int4", True),
        ([140], 11, 3, 1, None, "int4 int8", True),
    ],
    ids=["split", "window", "many-rows", "block", "block-window", "fp8", "int-window", "int-many-rows"],
)
def test_gqa_matches_the_reference_among_nan(cached, queries, heads, kv_heads, window, codes, causal, dtype):
    requests = requests_of(cached, queries)
    settings = dict(sinks=window is not None, causal=causal, codes=codes, target=4, verifying=True)
    work = attention.check(requests, heads, kv_heads, 64, 32, window, dtype, **settings)
    assert work.merges.any()


@pytest.mark.parametrize("window", [None, 3])
def test_the_reference_lets_a_block_see_all_of_itself(window):
    cache, tokens, work = attention.scene([(6, 5)], 1, 16, 16, torch.float32, verifying=True)
    q = randn(5, 2, 16, dtype=torch.float32)
    got = torch.empty_like(q)
    decode_attention_torch(q, cache, tokens, work._replace(causal=False), 0.25, window, got)

    page = tokens.page_table[0, 0]
    for query in range(5):
        first_key = 6 + query - window + 1 if window else 0
        keys = cache.keys[page, 0, first_key:11]
        values = cache.values[page, 0, first_key:11]
        assert_close(got[query], (q[query] @ keys.T * 0.25).softmax(1) @ values, torch.float32)


@every_dtype
@pytest.mark.parametrize(
    ("cached", "queries", "heads", "sizes", "code", "group"),
    [
        ([126], 5, 2, latent.TINY, "auto", None),
        ([0, 140, 14], 7, 3, latent.TINY, "auto", None),
        ([70, 15], 3, 2, (64, 24, 8, 20), "int8", 32),
    ],
    ids=["split", "many-rows", "int8"],
)
def test_mla_matches_the_reference_among_nan(cached, queries, heads, sizes, code, group, dtype):
    latent.check(requests_of(cached, queries), heads, sizes, 16, dtype, code, group, verifying=True)


def test_mla_without_work_still_writes_its_cache():
    latent.check([(14, 3), (0, 3)], 2, latent.TINY, 16, torch.float32, emptied=True, verifying=True)


@pytest.mark.parametrize(
    ("cached", "queries", "codes", "causal"),
    [
        on_gpu([32766], 4, "auto auto", True),
        on_gpu([5000], 8, "auto auto", True),
        on_gpu([5000], 16, "auto auto", False),
        on_gpu(SIXTEEN, 7, "auto auto", True),
        on_gpu(SIXTEEN, 16, "auto auto", True),
        on_gpu([5000], 8, "fp8 fp8", True),
        on_gpu(SIXTEEN, 16, "int4 int4", True),
    ],
)
def test_gqa_matches_the_reference_at_real_sizes(cached, queries, codes, causal):
    requests = requests_of(cached, queries)
    attention.check(requests, 32, 8, 128, 128, None, torch.bfloat16, causal=causal, codes=codes, verifying=True)


@pytest.mark.parametrize(("cached", "code"), [on_gpu([5118, 0, 126], "auto"), on_gpu([5118, 0, 126], "fp8")])
def test_mla_matches_the_reference_at_real_sizes(cached, code):
    latent.check(requests_of(cached, 4), 16, latent.PUBLISHED, 128, torch.bfloat16, code, verifying=True)
