import json
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.torch import load_file

from hocket import ops
from hocket.kernels.gemm import linear
from hocket.ops import QuantizedWeight
from support.ops import both_ways, triton_kernels
from support.quantized import FIXTURES, projections, rounded
from support.rows import few
from support.tensors import DEVICE, GPU, assert_close, every_dtype, on_gpu, randn

FP8, HALF = torch.float8_e4m3fn, torch.bfloat16 if GPU else torch.float32
LARGEST = {torch.int8: 127, FP8: 448}
# The error of rounding normal numbers, relative to their norm
ERRORS = {"int8": 0.01, "fp8": 0.03, "fp8-blocks": 0.03, "fp8-residual": 0.003, "int4": 0.12, "nvfp4": 0.11}
ERRORS |= {"mxfp4": 0.13, "nf4": 0.11, "fp4": 0.14}


def assert_codes(codes, values):
    """Each is the nearest to its value, but for what a division and a product with the inverse disagree about."""
    values = values.cpu().clamp(-LARGEST[codes.dtype], LARGEST[codes.dtype])
    nearest = values.to(FP8).float() if codes.dtype == FP8 else values.round()
    assert ((codes.cpu().float() - values).abs() <= (nearest - values).abs() + 1e-5 * values.abs()).all()


@every_dtype
@few(6, on_gpu=1)
@given(
    st.integers(1, 40), st.integers(1, 300), st.sampled_from([-1, 0, None]), st.sampled_from([*LARGEST]), st.booleans()
)
@example(5, 96, -1, torch.int8, False)
@example(5, 2080, -1, FP8, True)
@example(3, 2100, None, FP8, False)
@example(150, 272, 0, torch.int8, False)
def test_quantizing_and_back_matches_torch(dtype, rows, columns, dim, code, transposed):
    x = randn(columns, rows, dtype=dtype).T if transposed else randn(rows, columns, dtype=dtype)
    x *= randn(rows, 1, dtype=dtype)
    values = x.float().cpu()
    largest = values.abs().amax((0, 1) if dim is None else dim, keepdim=True)
    assert all(torch.equal(got.cpu(), largest) for got in both_ways(ops.absmax, x, dim))
    for codes, scales in both_ways(ops.quantize, x, code, dim=dim):
        torch.testing.assert_close(scales.cpu(), largest / LARGEST[code], rtol=1e-6, atol=1e-20)
        assert codes.dtype == code
        assert_codes(codes, values / scales.cpu())
    for got in both_ways(ops.dequantize, codes.to(DEVICE), scales.to(DEVICE), dtype):
        assert torch.equal(got.cpu(), (codes.float() * scales).to(dtype))


@pytest.mark.parametrize("code", LARGEST)
@pytest.mark.parametrize("shape", [(), (2, 3, 1), (32,)])
def test_given_scales_saturate(shape, code):
    x, scales = randn(2, 3, 32, dtype=HALF, scale=LARGEST[code]), torch.rand(shape, device=DEVICE) + 0.5
    for codes, _ in both_ways(ops.quantize, x, code, scales=scales):
        assert_codes(codes, x.float() / scales)


def test_zeros_stay_zeros_and_int32_can_be_scaled():
    for columns in 32, 33:
        for codes, scales in both_ways(ops.quantize, torch.zeros(2, 1, columns, device=DEVICE)):
            assert scales.shape == (2, 1, 1) and (scales > 0).all() and not codes.any()
    codes = torch.tensor([[70000, -3]], dtype=torch.int32, device=DEVICE)
    for got in both_ways(ops.dequantize, codes, torch.tensor([0.5, 2], device=DEVICE)):
        assert got.tolist() == [[35000, -6]]


def on_both(operator, weight, *inputs, **options):
    """The weight goes after the first input."""
    with triton_kernels():
        yield operator(*inputs[:1], weight, *inputs[1:], **options).cpu()
    inputs = [x.cpu() for x in inputs]
    yield operator(*inputs[:1], weight.to("cpu"), *inputs[1:], **options)


@pytest.mark.parametrize("scheme", ERRORS)
def test_each_scheme_rounds_as_it_should_and_multiplies(scheme):
    dense, x = randn(40, 200, dtype=HALF), randn(2, 2, 200, dtype=HALF)
    weight, bias = QuantizedWeight.from_dense(dense, scheme), randn(40, dtype=HALF, scale=10)
    for values in on_both(ops.dequantize_weight, weight):
        assert 0.3 < (values.float() - dense.cpu()).norm() / dense.float().norm().cpu() / ERRORS[scheme] < 1
        if scheme in ("int8", "fp8", "fp8-residual", "int4", "nvfp4") and not GPU:  # There, ties may fall otherwise.
            assert_close(values, rounded(dense, scheme), HALF)
    for got in on_both(ops.quantized_linear, weight, x, bias):
        assert_close(got, F.linear(x.cpu().float(), values.float(), bias.cpu().float()), HALF)


@every_dtype
@few(6, on_gpu=2)
@given(st.sampled_from([1, 3, 20]), st.integers(16, 70), st.integers(1, 300), st.sampled_from(["int4", "int8", "nf4"]))
def test_ragged_layers_in_groups_match_torch(dtype, tokens, outputs, inputs, scheme):
    weight = QuantizedWeight.from_dense(randn(outputs, inputs, dtype=dtype), scheme, group_size=32)
    x = randn(tokens, inputs + 1, dtype=dtype)[:, 1:]
    expected = x.cpu().float() @ ops.dequantize_weight(weight.to("cpu")).float().T
    for got in on_both(ops.quantized_linear, weight, x):
        assert_close(got, expected, dtype, 3e-4)  # A GEMV on 4-bit codes rounds its vector to about 14 bits.


@pytest.mark.parametrize("scheme", ["int8", "fp8", "fp8-blocks"])
@pytest.mark.parametrize("tokens", [3, on_gpu(301)])
def test_eight_bit_activations_match_torch_on_rounded_inputs(scheme, tokens):
    weight, x = QuantizedWeight.from_dense(randn(128, 512, dtype=HALF), scheme), randn(tokens, 512, dtype=HALF)
    groups = x.cpu().float().view(-1, 128 if scheme == "fp8-blocks" else 512)
    values = ops.dequantize_weight(weight.to("cpu")).float()
    expected = rounded(groups, scheme.removesuffix("-blocks")).view(x.shape) @ values.T
    for backend in "auto", "triton":
        for got in on_both(ops.quantized_linear, weight, x, quantize_activations=True, backend=backend):
            assert (got - expected).norm() < 0.75 * (x.cpu().float() @ values.T - expected).norm()


@pytest.mark.parametrize(
    ("scheme", "tokens", "backend", "kernel"),
    [
        ("fp8", 1, "auto", "gemv"),
        ("fp8", 16, "auto", "skinny_gemm"),
        ("fp8", 520, "auto", "cublas_gemm"),
        ("fp8", 520, "triton", "skinny_gemm"),
        on_gpu("int4", 40, "auto", "streamed_gemm"),
        on_gpu("int4", 1100, "auto", "streamed_gemm"),
    ],
)
def test_the_number_of_tokens_picks_the_kernel(scheme, tokens, backend, kernel):
    if kernel == "streamed_gemm" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    outputs, inputs = (1024, 4096) if GPU else (16, 32)
    weight, x = (
        QuantizedWeight.from_dense(randn(outputs, inputs, dtype=HALF), scheme),
        randn(tokens, inputs, dtype=HALF),
    )
    with triton_kernels(), mock.patch.object(linear, kernel, wraps=getattr(linear, kernel)) as spy:
        got = ops.quantized_linear(x, weight, backend=backend)
    assert spy.called
    assert_close(got.cpu(), x.cpu().float() @ ops.dequantize_weight(weight.to("cpu")).float().T, HALF)


def read_layer(fixture, name, tensors=None, **options):
    config = json.loads((FIXTURES[fixture] / "config.json").read_text())
    inputs = config["hidden_size"]
    shape = len(projections(fixture).get(name, [[]])[0]) - inputs, inputs
    tensors = load_file(FIXTURES[fixture] / "model.safetensors") if tensors is None else tensors
    return QuantizedWeight.from_checkpoint(tensors, name, shape, config, **options)


KEYS = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize("fixture", FIXTURES)
def test_a_layer_of_each_format_has_its_tools_values(fixture):
    for name, (signs, products) in projections(fixture).items():
        if name.endswith(("q_proj", "k_proj", "v_proj", "lm_head", "embed_tokens")):
            values = ops.dequantize_weight(read_layer(fixture, name, dtype=torch.float32)).double()
            found = torch.cat([values @ signs[len(values) :], signs[: len(values)] @ values])
            assert_close(found[None], products[None], torch.float32, 1e-4)
    assert values.any()


@pytest.mark.parametrize("fixture", ["gptq-act-order", "mlx-4-moe"])
def test_a_stored_layer_runs_on_the_kernels(fixture):
    weight, (signs, products) = read_layer(fixture, KEYS, dtype=HALF, device=DEVICE), projections(fixture)[KEYS]
    x, expected = signs[weight.shape[0] :].expand(2, -1), products[: weight.shape[0]].expand(2, -1)
    with triton_kernels():
        assert_close(ops.quantized_linear(x.to(DEVICE, HALF), weight).cpu(), expected, HALF)
        assert_close(x @ ops.dequantize_weight(weight).cpu().double().T, expected, HALF)


def test_empty_inputs_give_empty_results():
    x, weight = randn(0, 32, dtype=HALF), QuantizedWeight.from_dense(randn(4, 32, dtype=HALF), "int8")
    with triton_kernels():
        assert ops.quantized_linear(x, weight).shape == (0, 4)
        assert ops.dequantize(*ops.quantize(x)).shape == (0, 32)
        assert ops.absmax(x, 0).tolist() == [[0] * 32]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x, w: ops.quantized_linear(x, x), TypeError, "weight must be a QuantizedWeight"),
        (lambda x, w: ops.quantized_linear(x.T, w), ValueError, r"x must be \[32, 32\]"),
        (lambda x, w: ops.quantized_linear(x.half(), w), TypeError, "weight must be torch.float16"),
        (lambda x, w: ops.quantized_linear(x, w.to("meta")), ValueError, "weight must be on cpu"),
        (lambda x, w: ops.quantized_linear(x, w, quantize_activations=True), ValueError, "needs a weight in FP8"),
        (lambda x, w: ops.dequantize_weight(w.stack([w])), ValueError, r"weight must be \[outputs, inputs\]"),
        (lambda x, w: w.stack([w, w.from_dense(x, "nf4")]), ValueError, "one shape, scheme"),
        (lambda x, w: w.from_dense(x, "int3"), ValueError, "scheme must be"),
        (lambda x, w: w.from_dense(x, "fp8", group_size=32), ValueError, "group_size must be None"),
        (lambda x, w: read_layer("awq", KEYS), ValueError, "k_proj is not quantized"),
        (lambda x, w: read_layer("gptq-act-order", KEYS, {}), ValueError, "lacks .*qweight"),
        (
            lambda x, w: read_layer("gptq-act-order", KEYS, {f"{KEYS}.qweight": x.int()}),
            ValueError,
            r"qweight must be \[",
        ),
        (lambda x, w: ops.quantize(x, torch.uint8), ValueError, "dtype must be"),
        (lambda x, w: ops.absmax(x[None], 0), ValueError, "dim must be"),
        (lambda x, w: ops.dequantize(x, x), TypeError, "codes must be"),
        (lambda x, w: ops.quantize(x, scales=x), ValueError, r"scales is \[2, 32\]"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(x := torch.ones(2, 32), QuantizedWeight.from_dense(x, "int4"))


def test_they_trace_with_the_shapes_that_they_give():
    weight = QuantizedWeight.from_dense(randn(16, 32, dtype=HALF), "int8")

    def run(x):
        product = ops.quantized_linear(x, weight, quantize_activations=True)
        restored = ops.dequantize(*ops.quantize(x, FP8, dim=0))
        return product.view(-1), ops.dequantize_weight(weight).view(-1), restored.view(-1), ops.absmax(x).view(-1)

    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    for tokens in 3, 5:
        torch.testing.assert_close(compiled(x := randn(tokens, 32, dtype=HALF)), run(x))
