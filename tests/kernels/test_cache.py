import pytest
import torch
import torch.nn.functional as F

from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.quantize import rotate_torch, store_heads_torch
from hocket.kernels.kv_cache.rope import Rope, rope_and_store, rope_and_store_torch
from hocket.kernels.norm import Norm
from support.attention import check, poisoned_cache, scene
from support.cache import hadamard, rounded_heads
from support.layouts import slow
from support.tensors import DEVICE, assert_close, every_dtype, exact, ints, on_gpu, randn

every_format = pytest.mark.parametrize(
    ("codes", "size", "group"),
    [
        ("fp8 fp8", 128, 128),
        ("int8 int8", 64, 32),
        ("int8 int4", 256, 128),
        ("int4 int4", 64, 64),
        ("int4 int4", 128, 128),
        ("int4 fp8", 128, 32),
        ("auto int4", 256, 256),
        ("int8 auto", 128, 64),
    ],
)


@every_format
def test_the_references_read_back_what_the_format_describes(codes, size, group):
    """On the same numbers everywhere: one draw in a hundred has a tie that moves a whole group by its zero."""
    x, places = (3 * torch.randn(16, 2, size) + 1).to(DEVICE), torch.arange(16, device=DEVICE)
    cache = poisoned_cache(2, 2, 16, size, torch.float32, codes, group)
    for code, side in zip(codes.split(), cache.sides, strict=True):
        store_heads_torch(x, *side, ints([1] * 16), places)
        got = load_heads_torch(*side, ints([1] * 16), places)
        assert ((got - rounded_heads(x, code, group)).abs() > 1e-5).float().mean() < 1e-3
        if "int" in code:  # A group's errors cancel, but for the rounding of its zero.
            assert (got - x).unflatten(2, (-1, group)).mean(3).abs().max() < 2**-7


@pytest.mark.parametrize("size", [64, 128, 256])
def test_the_rotation_is_householders_and_then_hadamards(size):
    x, mirror = torch.randn(5, 3, size), F.normalize(torch.randn(size), dim=0)
    torch.testing.assert_close(
        rotate_torch(x, mirror), x @ (torch.eye(size) - 2 * mirror.outer(mirror)) @ hadamard(size)
    )


def written(codes, size, group, dtype, rope, qkv, rotated=True):
    """By the kernel and by the reference: the queries, and the cache."""
    rotated = rotated and not codes.startswith("auto")
    frame = F.normalize(randn(2, 3, size, dtype=torch.float32), dim=2) if rotated else None
    _, tokens, _ = scene([(14, 4), (31, 1), (0, 7)], 3, size, 16, dtype)
    caches = [poisoned_cache(7, 3, 16, size, dtype, codes, group)._replace(frame=frame) for _ in "ab"]
    expected, live = rope_and_store_torch(exact(qkv), exact(rope), caches[1], tokens), tokens.slots >= 0
    assert_close(rope_and_store(qkv, rope, caches[0], tokens)[live], expected[live], dtype)
    return [[part.view(torch.uint8) for part in cache[:4] if part is not None] for cache in caches]


@every_dtype
@every_format
def test_the_kernel_and_the_reference_store_the_same_bytes(codes, size, group, dtype):
    """The heads include empty, constant, tiny and huge ones."""
    turns = randn(40, size // 2, dtype=torch.float32)
    qkv = randn(16, 24, size, dtype=torch.float32)
    qkv[0, 18:], qkv[1, 21:], qkv[2], qkv[3, 18:] = 1e-9, 2.5, qkv[2] * 1e-4, qkv[3, 18:] * 1e4
    qkv[4, 21:], qkv[5, 18:, 3] = 0, -65000
    rope = Rope(torch.cat([turns.cos(), turns.sin()], 1))
    for got, expected in zip(*written(codes, size, group, dtype, rope, qkv.to(dtype).flatten(1)), strict=True):
        assert torch.equal(got, expected)


@every_dtype
@pytest.mark.parametrize("codes", ["fp8 fp8", "int4 int4"])
def test_unrotated_keys_are_stored_alike_too(codes, dtype):
    rope, qkv = Rope(randn(40, 64, dtype=torch.float32)), randn(16, 24 * 64, dtype=dtype, scale=100)
    for got, expected in zip(*written(codes, 64, 64, dtype, rope, qkv, rotated=False), strict=True):
        assert torch.equal(got, expected)


@every_dtype
def test_behind_a_norm_only_a_near_tie_rounds_differently(dtype):
    rope = Rope(randn(40, 128, dtype=torch.float32), Norm(randn(2, 128, dtype=dtype), 0.1))
    got, expected = written("int4 int4", 128, 128, dtype, rope, randn(16, 24 * 128, dtype=dtype))
    assert sum(int((a != b).sum()) for a, b in zip(got, expected, strict=True)) <= 3


@every_dtype
@every_format
def test_attention_matches_the_reference_among_nan(codes, size, group, dtype):
    check([(150, 1), (0, 1), (45, 20)], 3, 1, size, 32, None, dtype, codes=codes, group=group)


@every_dtype
@pytest.mark.parametrize("page", [slow(16), 128])
def test_a_window_matches_the_reference(page, dtype):
    check([(300, 1), (5, 1), (100, 2)], 9, 1, 64, page, 70, dtype, codes="int4 int4")


@pytest.mark.parametrize("codes", ["fp8 fp8", "int8 int4", "int4 int4"])
@pytest.mark.parametrize(
    "requests",
    [
        on_gpu([(32767, 1)]),
        on_gpu([(100 + i * 7919 % 1900, 1) for i in range(250)]),
        on_gpu([(9000, 1), (3, 1), (0, 3000), (5001, 777)]),
    ],
    ids=["long", "many", "mixed"],
)
def test_real_shapes_match_the_reference(requests, codes):
    check(requests, 32, 8, 128, 128, None, torch.bfloat16, codes=codes)


@pytest.mark.gpu
def test_pages_past_two_billion_words_are_read():
    check([(500, 1), (100, 200)], 32, 8, 128, 128, None, torch.bfloat16, spare_pages=2**16, codes="int4 int4")
    torch.cuda.empty_cache()
