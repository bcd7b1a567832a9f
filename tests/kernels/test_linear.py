import pytest
import torch

from hocket.kernels.gemm.linear import Linear, cublas_gemm, gemv, linear_torch, skinny_gemm
from hocket.kernels.norm import Norm
from support.tensors import assert_close, every_dtype, exact, on_gpu, randn

FUSIONS = {
    "plain": {},
    "qkv": dict(norm=True, bias=True),
    "gate-up": dict(norm=True, bias=True, gate="silu"),
    "down": dict(add=True, scale=0.5),
    "down-with-bias": dict(add=True, bias=True, scale=0.5),
    "head": dict(float32=True, scale=0.25),
}


def check(kernel, tokens, outputs, inputs, dtype, norm=False, bias=False, add=False, **settings):
    rows = outputs * (2 if "gate" in settings else 1)
    weight = randn(rows, inputs, dtype=dtype, scale=inputs**-0.5)
    layer = Linear(weight, randn(rows, dtype=dtype) if bias else None, **settings)
    arguments = (
        randn(tokens, inputs, dtype=dtype, scale=2),
        layer,
        Norm(randn(inputs, dtype=dtype), 0.01) if norm else None,
        randn(tokens, outputs, dtype=torch.float32 if layer.float32 else dtype) if add else None,
    )
    expected, got = linear_torch(*map(exact, arguments)), kernel(*arguments)
    assert got.dtype == (torch.float32 if layer.float32 else dtype)
    assert not add or got.data_ptr() == arguments[3].data_ptr()
    assert_close(got, expected, dtype)


@every_dtype
@pytest.mark.parametrize("fusion", FUSIONS)
@pytest.mark.parametrize(
    ("kernel", "tokens", "outputs", "inputs"),
    [
        (gemv, 2, 27, 1100),
        (skinny_gemm, 3, 270, 136),
        (skinny_gemm, 5, 27, 1024),
        (skinny_gemm, 70, 27, 64),
        (cublas_gemm, 5, 27, 64),
    ],
)
def test_every_fusion_matches_the_reference_on_ragged_shapes(kernel, tokens, outputs, inputs, fusion, dtype):
    check(kernel, tokens, outputs, inputs, dtype, **FUSIONS[fusion])


@pytest.mark.parametrize(("kernel", "tokens"), [on_gpu(gemv, 1), on_gpu(skinny_gemm, 5), on_gpu(cublas_gemm, 70)])
def test_a_low_rank_bias_is_added_to_float32_logits(kernel, tokens):
    check(kernel, tokens, 151936 + 5, 256, torch.bfloat16, add=True, float32=True)


@pytest.mark.parametrize(("kernel", "tokens"), [on_gpu(gemv, 1), on_gpu(skinny_gemm, 16), on_gpu(skinny_gemm, 31)])
@pytest.mark.parametrize(
    ("fusion", "outputs", "inputs"),
    [("qkv", 6144, 4096), ("gate-up", 12288, 4096), ("down", 4096, 12288), ("head", 2**19 + 16, 4096)],
)
def test_real_shapes_match_the_reference_past_two_billion_weights(kernel, tokens, fusion, outputs, inputs):
    check(kernel, tokens, outputs, inputs, torch.bfloat16, **FUSIONS[fusion])
    torch.cuda.empty_cache()
