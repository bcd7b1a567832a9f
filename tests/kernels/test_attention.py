import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hocket.kernels.attention.work import split_contexts
from hocket.kernels.kv_cache.rope import Rope, rope_and_store, rope_and_store_torch
from hocket.kernels.norm import Norm
from hocket.workers.runners.batch import Batcher
from support.attention import check, scene
from support.tensors import assert_close, every_dtype, exact, on_gpu, randn


@every_dtype
@pytest.mark.parametrize("window", [None, 21])
@pytest.mark.parametrize(
    ("requests", "heads", "kv_heads", "size", "page"),
    [
        ([(300, 1)], 3, 1, 24, 16),
        ([(0, 1), (15, 1), (16, 1), (700, 1), (64, 1)], 4, 2, 16, 128),
        ([(0, 37), (50, 1), (45, 140), (31, 2)], 2, 1, 24, 32),
        ([(70, 40), (5, 1)], 2, 2, 256, 16),
    ],
    ids=["split", "decodes", "mixed", "wide"],
)
def test_attention_matches_the_reference_among_nan(requests, heads, kv_heads, size, page, window, dtype):
    check(requests, heads, kv_heads, size, page, window, dtype)


@every_dtype
@pytest.mark.parametrize(("window", "codes"), [(None, "auto auto"), (21, "int8 int8")])
def test_a_sink_counts_once_however_a_context_is_split(window, codes, dtype):
    check([(200, 1), (0, 1), (20, 5)], 3, 1, 64, 32, window, dtype, sinks=True, codes=codes, target=4)


def test_a_context_of_many_splits_among_several_others_matches_the_reference():
    check([(1500, 1)] + 5 * [(130, 1)], 2, 1, 16, 128, None, torch.float32, target=40)


@pytest.mark.parametrize("kv_heads", [4, 8])
@pytest.mark.parametrize(
    "requests",
    [
        on_gpu([(32767, 1)]),
        on_gpu([(5000, 1)]),
        on_gpu([(0, 1024), (128, 1000), (77, 333), (0, 5)]),
        on_gpu([(100 + i * 7919 % 1900, 1) for i in range(250)]),
        on_gpu([(9000, 1), (3, 1), (0, 3000), (5001, 777)]),
    ],
    ids=["long", "ragged", "prompts", "many", "mixed"],
)
def test_real_shapes_match_the_reference(requests, kv_heads):
    check(requests, 32, kv_heads, 128, 128, None, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("codes", ["auto auto", "int4 int4"])
def test_heads_of_256_match_the_reference_in_long_steps_and_over_shared_pages(codes):
    check([(9000, 1), (3, 1), (0, 3000), (5001, 777)], 16, 4, 256, 128, None, torch.bfloat16, codes=codes)
    work = check([(2100, 1)] * 40, 16, 4, 256, 128, None, torch.bfloat16, codes=codes, shared=[(slice(0, 40), 16)])
    assert len(work.prefix_tiles)


@pytest.mark.gpu
def test_pages_past_two_billion_numbers_are_read():
    check([(500, 1), (100, 200)], 32, 8, 128, 128, None, torch.bfloat16, spare_pages=2**14)
    torch.cuda.empty_cache()


@every_dtype
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "turning", "norm"),
    [(9, 3, 24, 24, False), (32, 4, 128, 128, True), (3, 1, 256, 64, True), (0, 2, 32, 32, True)],
)
def test_rope_and_the_cache_write_match_the_reference(heads, kv_heads, size, turning, norm, dtype):
    cache, tokens, _ = scene([(14, 4), (31, 1)], kv_heads, size, 16, dtype)
    qkv, live = randn(len(tokens.slots), (heads + 2 * kv_heads + 1) * size, dtype=dtype)[:, :-size], tokens.slots >= 0
    rope = Rope(randn(40, turning, dtype=torch.float32), Norm(randn(2, size, dtype=dtype), 0.1) if norm else None)
    reference = exact(cache)
    expected = rope_and_store_torch(exact(qkv), exact(rope), reference, tokens)
    queries = rope_and_store(qkv, rope, cache, tokens)
    if heads:  # A block drafter caches keys and values that have no queries.
        assert_close(queries[live], expected[live], dtype)
    for got, wanted in zip(cache[:2], reference[:2], strict=True):
        assert torch.equal(got.isnan(), wanted.isnan())
        assert_close(got.nan_to_num().flatten(0, 2), wanted.nan_to_num().flatten(0, 2), dtype)


@given(st.lists(st.integers(1, 2**20), min_size=1, max_size=300), st.integers(1, 600))
def test_splits_cover_each_context_once_within_the_room_that_graphs_have(lengths, target):
    order = np.arange(len(lengths), dtype=np.int32)
    splits, merges = split_contexts(order, order, np.array(lengths, np.int32), target)
    room = Batcher(300, 300, target, (64, 128), torch.device("cpu")).layout(len(lengths), 0)
    assert len(splits) <= room.splits and len(merges) <= room.merges
    for token in order:
        mine = splits[splits[:, 0] == token]
        assert mine[:, 3].tolist() == list(range(mine[0, 4])) and len(mine) <= target
    merged = [[token, part, parts, first + part] for token, first, parts, _ in merges for part in range(parts)]
    assert splits[splits[:, 6] >= 0][:, [0, 3, 4, 6]].tolist() == merged
    assert [result for *_, result in merged] == list(range(len(merged))) and (splits[splits[:, 6] < 0, 4] == 1).all()
