from unittest import mock

import pytest
import torch

from hocket.kernels.embedding import embed, embed_torch
from hocket.kernels.gemm.linear import (
    Linear,
    cublas_eight_bit_gemm,
    cublas_gemm,
    eight_bit_gemm,
    eight_bit_gemm_torch,
    gemv,
    linear_torch,
    skinny_gemm,
    streamed_gemm,
)
from hocket.kernels.gemm.quantized_tiles import Teams
from hocket.kernels.kv_cache.layout import Tokens
from hocket.kernels.moe.experts import Experts, follow_grouped_routes_torch
from hocket.kernels.moe.gemv import follow_each_route
from hocket.kernels.moe.grouped_gemm import follow_grouped_routes
from hocket.kernels.moe.routing import route_torch
from hocket.kernels.norm import Norm
from hocket.kernels.quant.matrix import dense_weight
from hocket.runtime.model.quantization.schemes import CODE_BITS
from hocket.workers.loading.packing import join, pack
from hocket.workers.loading.quantizers import quantize
from support.packed import EIGHT_BITS, SCHEMES, random_packed
from support.tensors import DEVICE, GPU, assert_close, every_dtype, exact, ints, on_gpu, randn

HALF = torch.bfloat16 if GPU else torch.float32
# A code that lies between two neighbours may be rounded either way, so 8-bit activations agree as bfloat16 does.
ROUNDED = torch.bfloat16


def integer_error(kernel, name):
    """GEMVs on 4-bit codes round the vector to about 14 bits, which only float32 can tell."""
    return 3e-4 if kernel in (gemv, follow_each_route) and CODE_BITS[SCHEMES[name].code] == 4 else 0


def check(kernel, name, tokens, outputs, inputs, dtype, gated):
    """Either a normalized, gated layer with a bias, or one that adds to the residual."""
    weight = random_packed(name, outputs * (1 + gated), inputs, dtype)
    layer = Linear(weight, randn(2 * outputs, dtype=dtype), "silu") if gated else Linear(weight, scale=0.5)
    rounds = kernel in (eight_bit_gemm, cublas_eight_bit_gemm)
    before = Norm(randn(inputs, dtype=dtype), 0.01) if gated else "silu" if rounds else None
    x = randn(tokens, inputs * (2 if before == "silu" else 1), dtype=dtype, scale=2)
    arguments = x, layer, before, None if gated else randn(tokens, outputs, dtype=dtype, scale=0.1)
    expected = (eight_bit_gemm_torch if rounds else linear_torch)(*map(exact, arguments))
    assert_close(kernel(*arguments), expected, ROUNDED if rounds else dtype, integer_error(kernel, name))


@every_dtype
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(
    ("kernel", "tokens", "outputs", "inputs", "gated"),
    [(gemv, 1, 21, 1100, True), (skinny_gemm, 3, 140, 200, False), (cublas_gemm, 5, 11, 600, True)],
)
def test_weight_only_kernels_match_the_reference_on_ragged_shapes(kernel, name, tokens, outputs, inputs, gated, dtype):
    check(kernel, name, tokens, outputs, inputs, dtype, gated)


@pytest.mark.parametrize("name", ["int4", "fp8-blocks", "fp8-residual"])
@pytest.mark.parametrize(("kernel", "tokens", "inputs"), [(gemv, 1, 8320), (skinny_gemm, 3, 1024)])
def test_a_depth_that_is_looped_over_or_split_matches_the_reference(kernel, name, tokens, inputs):
    check(kernel, name, tokens, 20, inputs, HALF, gated=False)


@every_dtype
@pytest.mark.parametrize("name", EIGHT_BITS)
@pytest.mark.parametrize(("tokens", "outputs", "inputs", "gated"), [(3, 70, 200, True), (5, 128, 1024, False)])
def test_eight_bit_activations_match_the_reference(name, tokens, outputs, inputs, gated, dtype):
    check(eight_bit_gemm, name, tokens, outputs, inputs, dtype, gated)


@pytest.mark.parametrize("dtype", [on_gpu(torch.bfloat16), on_gpu(torch.float16)])
@pytest.mark.parametrize("name", ["fp8", "fp8-blocks"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated", "takers"),
    [(128, 1024, True, "fp8 fp8-blocks"), (48, 200, False, "fp8"), (256, 768, False, "fp8"), (70, 512, False, "")],
)
def test_cublas_takes_the_fp8_weights_that_it_can(name, outputs, inputs, gated, takers, dtype):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper's plans use it")
    with mock.patch("torch._scaled_mm", wraps=torch._scaled_mm) as cublas:
        check(cublas_eight_bit_gemm, name, 131, outputs, inputs, dtype, gated)
    assert cublas.called == (name in takers.split())


@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("tokens", "inputs"), [on_gpu(50, 1000), on_gpu(150, 2048)])
def test_tiles_of_many_tokens_match_the_reference(name, tokens, inputs):
    check(skinny_gemm, name, tokens, 1000, inputs, HALF, gated=tokens < 64)


hopper = pytest.mark.skipif(not GPU or torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper")


@hopper
@pytest.mark.parametrize("name", SCHEMES)
@pytest.mark.parametrize(("dtype", "gated"), [on_gpu(torch.bfloat16, True), on_gpu(torch.float16, False)])
def test_the_streamed_kernel_matches_the_reference_on_ragged_shapes(name, dtype, gated):
    check(streamed_gemm, name, 150 if gated else 1300, 1003, 1000, dtype, gated)


@hopper
@pytest.mark.parametrize(("m", "pieces"), [on_gpu(64, 1), on_gpu(128, 1), on_gpu(64, 3)])
@pytest.mark.parametrize(("teams", "splits"), [(2, 1), (3, 1), (2, 4), (3, 2)])
def test_each_kind_of_streamed_job_matches_the_reference_and_repeats_its_bits(m, pieces, teams, splits):
    with mock.patch("hocket.kernels.gemm.linear.streamed_teams", return_value=Teams(m, pieces, teams, splits)):
        check(streamed_gemm, "int4", 1700, 1003, 2048, HALF, gated=teams == 3)
        layer, x = Linear(random_packed("int4", 4096, 2048, HALF)), randn(200, 2048, dtype=HALF)
        first = streamed_gemm(x, layer)
        assert all(torch.equal(streamed_gemm(x, layer), first) for _ in range(50))


def test_a_gemv_in_integers_takes_a_huge_input_zeros_and_nan():
    layer, x = Linear(random_packed("int4", 16, 256, HALF), float32=True), randn(1, 256, dtype=HALF)
    x[0, 40] = 3000
    assert_close(gemv(x, layer), linear_torch(exact(x), exact(layer)), torch.float32, 3e-4)
    assert not gemv(x * 0, layer).any()
    x[0, 100] = torch.nan
    assert gemv(x, layer).isnan().all()


def test_integers_are_summed_exactly_past_the_range_of_a_floats_mantissa():
    weight = random_packed("int8", 16, 4096, HALF)
    weight.data.fill_(127)[:, 2048:] = -127
    weight.data[:, -1] = -126
    weight.gains.fill_(1)
    x = torch.full((2, 4096), 127, dtype=HALF, device=weight.data.device)
    assert eight_bit_gemm(x, Linear(weight, float32=True)).unique().tolist() == pytest.approx([127], abs=1e-3)


@pytest.mark.parametrize("name", ["affine-4", "affine-8", "nvfp4"])
def test_a_packed_embedding_matches_the_reference(name):
    weight, ids = random_packed(name, 9, 200, HALF), ints([[3, 4, 12, 13, 7]])
    arguments = ids, Tokens(ints([0, 0, 0, 0, -1]), ints(range(5)), None), weight, 4, 0.5
    expected = embed_torch(*arguments)
    assert expected.any(1).tolist() == [False, True, True, False, False]
    assert_close(embed(*arguments), expected, HALF)


def check_experts(kernel, names, tokens, top_k, hidden, inner, eight_bits=False, ups=None):
    """`names` has a scheme, or None, and a number of experts for each run. Two more experts are another rank's."""

    def bank(rows, inputs, names=names):
        runs = [join([random_packed(name or "int8", rows, inputs, HALF) for _ in range(n)], True) for name, n in names]
        dense = [torch.stack([dense_weight(run[e], HALF) for e in range(len(run))]) for run in runs if len(runs) > 1]
        return [run if name else dense[i] for i, (run, (name, _)) in enumerate(zip(runs, names, strict=True))]

    held = range(1, 1 + sum(count for _, count in names))
    router = Linear(randn(len(held) + 2, hidden, dtype=HALF))
    layer = Experts(router, bank(2 * inner, hidden), bank(hidden, inner), held, top_k, True, "silu", 0.5)
    if ups:
        layer = layer._replace(gate_up=bank(inner, hidden), up=bank(inner, hidden, ups))
    routes = route_torch(randn(tokens, len(held) + 2, dtype=torch.float32), ints(range(tokens)), top_k, True, held)
    x, options = randn(tokens, hidden, dtype=HALF), dict(eight_bits=True) if eight_bits else {}
    expected = follow_grouped_routes_torch(exact(x), exact(layer), routes, **options)
    got = kernel(x, layer, routes, **options)
    if eight_bits:  # Two roundings in a row: the kernel is much nearer to its reference than either is to 16 bits.
        unrounded = follow_grouped_routes_torch(exact(x), exact(layer), routes)
        assert (got - expected).norm() < 0.7 * (unrounded - expected).norm() < 0.1 * expected.norm()
    else:
        assert_close(got, expected, HALF, integer_error(kernel, names[0][0]))


@pytest.mark.parametrize("name", ["int4", "act-order", "nvfp4", "fp8-blocks", "affine-8"])
@pytest.mark.parametrize(
    ("kernel", "tokens"), [(follow_each_route, 1), (follow_grouped_routes, 5), (follow_grouped_routes, 17)]
)
def test_quantized_experts_match_the_reference(kernel, name, tokens):
    check_experts(kernel, [(name, 3)], tokens, 3, 136, 40)


@pytest.mark.parametrize("name", EIGHT_BITS)
@pytest.mark.parametrize("tokens", [5, 17])
def test_experts_with_eight_bit_activations_match_the_reference(name, tokens):
    check_experts(follow_grouped_routes, [(name, 3)], tokens, 3, 256, 128, eight_bits=True)


def test_a_bank_of_mixed_formats_matches_the_reference():
    check_experts(follow_each_route, [("fp8", 1), (None, 2), ("act-order", 2)], 4, 3, 136, 40)


def test_gates_and_ups_that_are_held_differently_match_the_reference():
    check_experts(follow_each_route, [("act-order", 3)], 2, 3, 136, 40, ups=[("fp8", 1), ("act-order", 2)])


@pytest.mark.parametrize(("kernel", "tokens"), [(gemv, 1), (skinny_gemm, 3), (cublas_gemm, 5)])
def test_a_narrow_share_of_act_order_is_padded_to_runs_of_16(kernel, tokens):
    stored = quantize(randn(24, 640, dtype=torch.float32), SCHEMES["act-order"], HALF)
    stored = stored._replace(groups=torch.arange(640) % 10)
    share, whole = (pack(stored, range(24), cut, DEVICE, HALF) for cut in (range(80, 165), range(640)))
    assert len(share.order) == 10 * 16
    x = randn(tokens, 85, dtype=HALF)
    expected = exact(x) @ dense_weight(whole, torch.float32)[:, 80:165].T
    assert_close(kernel(x, Linear(share)), expected, HALF, integer_error(kernel, "act-order"))


@pytest.mark.parametrize("name", ["w4a16", "int4", "nvfp4", "nf4", "fp8", "fp8-blocks", "int8", "fp8-residual"])
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(12288, 4096, True), (4096, 12288, False)])
@pytest.mark.parametrize("tokens", [on_gpu(1), on_gpu(16), on_gpu(200), on_gpu(2100)])
def test_real_shapes_match_the_reference(name, tokens, outputs, inputs, gated):
    few, many = (eight_bit_gemm, cublas_eight_bit_gemm) if name in EIGHT_BITS else (skinny_gemm, cublas_gemm)
    check(gemv if tokens == 1 else few if tokens <= 256 else many, name, tokens, outputs, inputs, HALF, gated)


@pytest.mark.parametrize("name", ["w4a16", "fp8-blocks"])
@pytest.mark.parametrize("tokens", [on_gpu(1), on_gpu(16), on_gpu(256), on_gpu(500), on_gpu(4096)])
def test_real_experts_match_the_reference(name, tokens):
    kernel = follow_each_route if tokens == 1 else follow_grouped_routes
    check_experts(kernel, [(name, 126)], tokens, 8, 2048, 768, eight_bits=name in EIGHT_BITS and tokens > 1)
