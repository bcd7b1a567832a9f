import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

from hocket.kernels.device.info import device_info
from hocket.kernels.kv_cache.dequantize import load_heads_torch
from hocket.kernels.kv_cache.layout import Cache, Tokens
from hocket.kernels.kv_cache.quantize import store_heads_torch
from hocket.kernels.mla.forward import (
    MLAWeights,
    latent_attention,
    latent_attention_torch,
    latent_split_target,
    latent_tile_sizes,
)
from hocket.kernels.norm import Norm
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.workers.runners.batch import Batcher
from support.attention import poisoned_cache
from support.tensors import DEVICE, assert_close, every_dtype, exact, on_gpu, randn

TINY, PUBLISHED = (40, 24, 8, 20), (512, 128, 64, 128)  # rank, nope size, rope size, value size
MIXED = [(0, 37), (50, 1), (45, 40), (0, 1), (31, 2)]
LONG_MIXED = [(0, 300), (5000, 1), (1000, 333), (0, 1), (127, 2), (63, 1), (256, 128)]


def empty_cache(requests, rank, rope, page, dtype, code="auto", group=None):
    """On shuffled pages, of which the first belongs to no request."""
    width = -(-max(map(sum, requests)) // page)
    table = 1 + torch.randperm(len(requests) * width, device=DEVICE).int().view(len(requests), width)
    latents = poisoned_cache(1 + table.numel(), 1, page, rank, dtype, f"{code} auto", group)
    return latents._replace(values=poisoned_cache(1 + table.numel(), 1, page, rope, dtype).keys), table


def step(requests, table, heads, dtype, target=None):
    """Padded, for requests of (cached, new) tokens."""
    starts, counts = map(list, zip(*requests, strict=True))
    target = target or latent_split_target(heads, device_info(DEVICE))
    batcher = Batcher(256, 2**15, target, latent_tile_sizes(dtype.itemsize), DEVICE)
    batch = batcher.views(batcher.load(StepPlan(list(range(len(requests))), starts, counts, []), for_graph=True))
    return Tokens(batch.slots, batch.positions, table), batch.work


def contents(cache):
    pages, _, page, _ = cache.shape
    slots = torch.arange(pages * page, device=DEVICE)
    return [load_heads_torch(*side, slots // page, slots % page).float() for side in cache.sides]


def check(requests, heads, sizes, page, dtype, code="auto", group=None, interleaved=True, target=None):
    rank, nope, rope, value = sizes
    cache, table = empty_cache(requests, rank, rope, page, dtype, code, group)
    for row, (cached, _) in enumerate(requests):
        at = torch.arange(cached, device=DEVICE)
        for side, size in zip(cache.sides, (rank, rope), strict=True):
            store_heads_torch(randn(cached, 1, size, dtype=torch.float32), *side, table[row, at // page], at % page)
    tokens, work = step(requests, table, heads, dtype, target)
    turns = randn(max(map(sum, requests)), rope // 2, dtype=torch.float32, scale=3)
    layer = MLAWeights(
        Norm(1 + randn(rank, dtype=dtype, scale=0.1), 1e-6), torch.cat([turns.cos(), turns.sin()], 1),
        randn(heads, nope + value, rank, dtype=dtype, scale=rank**-0.5), value, (nope + rope) ** -0.5, interleaved,
    )  # fmt: skip
    both, live = (
        randn(len(tokens.slots), heads * (nope + rope) + rank + rope, dtype=dtype, scale=1.5),
        tokens.slots >= 0,
    )
    both[~live] = torch.nan
    q, kv = both.split([heads * (nope + rope), rank + rope], 1)
    reference = Cache(*(x if x is None else x.clone() for x in cache))
    expected = latent_attention_torch(exact(q), exact(kv), exact(layer), reference, tokens, work)
    got = latent_attention(q, kv, layer, cache, tokens, work)
    # On a GPU the norm's last bit differs, and now and then a code with it.
    slack = 2e-2 if cache.quantized and DEVICE.type == "cuda" else 0
    assert_close(got[live], expected[live], dtype, slack)
    for stored, wanted in zip(contents(cache), contents(reference), strict=True):
        assert torch.equal(stored.isnan(), wanted.isnan())
        assert_close(stored.nan_to_num(), wanted.nan_to_num(), dtype, slack)


@every_dtype
@pytest.mark.parametrize(
    ("requests", "heads", "page", "interleaved"),
    [
        ([(300, 1)], 3, 16, True),
        ([(0, 1), (15, 1), (16, 1), (200, 1), (64, 1)], 3, 128, False),
        (MIXED, 2, 32, True),
        ([(5, 70)], 1, 16, False),
        ([(20, 1), (3, 1)], 18, 16, True),
    ],
    ids=["split", "decodes", "mixed", "prompt", "many-heads"],
)
def test_latent_attention_matches_the_reference_among_nan(requests, heads, page, interleaved, dtype):
    check(requests, heads, TINY, page, dtype, interleaved=interleaved)


def test_a_context_of_many_splits_among_many_others_matches_the_reference():
    check([(640, 1)] + 17 * [(3, 1)], 1, TINY, 128, torch.float32, target=40)


@every_dtype
@pytest.mark.parametrize(("rank", "code", "group"), [(256, "fp8", None), (256, "int8", 32), (64, "int8", 64)])
def test_eight_bit_latents_match_the_reference(rank, code, group, dtype):
    check([(70, 1), (21, 11)], 2, (rank, 24, 8, 20), 16, dtype, code, group)


@pytest.mark.parametrize(
    ("requests", "heads", "page", "dtype", "code", "group"),
    [
        on_gpu([(32767, 1)], 16, 128, torch.bfloat16, "auto", None),
        on_gpu([(37 * n, 1) for n in range(100)], 16, 128, torch.bfloat16, "auto", None),
        on_gpu([(2000, 2100), (77, 1)], 16, 128, torch.bfloat16, "auto", None),
        on_gpu(LONG_MIXED, 128, 128, torch.bfloat16, "auto", None),
        on_gpu(LONG_MIXED, 20, 64, torch.float16, "auto", None),
        on_gpu(LONG_MIXED, 5, 16, torch.bfloat16, "auto", None),
        on_gpu(LONG_MIXED, 16, 128, torch.bfloat16, "fp8", None),
        on_gpu(LONG_MIXED, 64, 128, torch.bfloat16, "int8", 32),
        on_gpu(LONG_MIXED, 16, 32, torch.bfloat16, "int8", 256),
        on_gpu(MIXED, 4, 128, torch.float32, "auto", None),
    ],
)
def test_published_shapes_match_the_reference(requests, heads, page, dtype, code, group):
    check(requests, heads, PUBLISHED, page, dtype, code, group)


@pytest.mark.parametrize("interleaved", [True, False])
@torch.no_grad()
def test_the_reference_matches_transformers_through_two_chunks_and_a_decode(interleaved):
    (rank, nope, rope, value), heads, length = TINY, 3, 100
    config = DeepseekV3Config(
        hidden_size=48, num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=None, kv_lora_rank=rank,
        qk_nope_head_dim=nope, qk_rope_head_dim=rope, v_head_dim=value, rope_interleave=interleaved,
        attn_implementation="eager",
    )  # fmt: skip
    oracle, x = DeepseekV3Attention(config, 0).to(DEVICE), randn(length, 48, dtype=torch.float32, scale=3)
    oracle.kv_a_layernorm.weight.normal_(1, 0.2)
    cos, sin = DeepseekV3RotaryEmbedding(config).to(DEVICE)(x, torch.arange(length, device=DEVICE)[None])
    expected = oracle(x[None], (cos, sin), torch.full((length, length), -torch.inf, device=DEVICE).triu(1))[0][0]
    norm = Norm(oracle.kv_a_layernorm.weight, oracle.kv_a_layernorm.variance_epsilon)
    angles, up = torch.cat([cos[0, :, : rope // 2], sin[0, :, : rope // 2]], 1), oracle.kv_b_proj.weight
    layer = MLAWeights(norm, angles, up.view(heads, -1, rank), value, oracle.scaling, interleaved)
    cache, table = empty_cache([(0, length)], rank, rope, 16, x.dtype)
    for start, count in (0, 21), (21, 78), (99, 1):
        tokens, work = step([(start, count)], table, heads, x.dtype)
        q, kv = oracle.q_proj(x[tokens.positions]), oracle.kv_a_proj_with_mqa(x[tokens.positions])
        got = oracle.o_proj(latent_attention_torch(q, kv, layer, cache, tokens, work))
        assert_close(got[:count], expected[start : start + count], x.dtype)
