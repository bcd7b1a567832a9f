import pytest
import torch
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention, DeepseekV3RotaryEmbedding

from hocket.kernels.mla.forward import (
    MLAWeights,
    latent_attention_torch,
)
from hocket.kernels.norm import Norm
from support.latent import PUBLISHED, TINY, check, empty_cache, step
from support.tensors import DEVICE, assert_close, every_dtype, on_gpu, randn

MIXED = [(0, 37), (50, 1), (45, 40), (0, 1), (31, 2)]
LONG_MIXED = [(0, 300), (5000, 1), (1000, 333), (0, 1), (127, 2), (63, 1), (256, 128)]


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
