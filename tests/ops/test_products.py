from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import ResNetConfig, ResNetForImageClassification

from hocket import ops
from hocket.kernels.gemm.tiles import Tile
from support.ops import both_ways, triton_kernels
from support.rows import TORCH_ACTIVATIONS, few
from support.tensors import DEVICE, GPU, assert_close, every_dtype, on_gpu, randn

BACKENDS = "auto", "triton"


def wide(*tensors):
    return (None if x is None else x.cpu().double() for x in tensors)


def assert_matches(got, expected, dtype):
    """As a whole: a short row's sum may cancel."""
    assert got.dtype == dtype and got.shape == expected.shape
    assert_close(got.cpu().reshape(1, -1), expected.reshape(1, -1), dtype)


def strided(layout, *shape, dtype, scale=1.0):
    *batch, rows, columns = shape
    if layout == "transposed":
        return randn(*batch, columns, rows, dtype=dtype, scale=scale).mT
    gap = 2 if layout == "gaps" else 1
    return randn(*batch, rows, columns * gap, dtype=dtype, scale=scale)[..., gap - 1 :: gap]


layouts = st.sampled_from(["rows", "transposed", "gaps"])


@every_dtype
@few(10, on_gpu=3)
@given(
    st.sampled_from([(), (1,), (5,), (2, 3), (70,)]), st.integers(8, 80), st.integers(1, 150), layouts, layouts,
    st.booleans(), st.sampled_from(BACKENDS),
)  # fmt: skip
@example((3,), 20, 1024, "gaps", "rows", True, "auto")  # split over its depth
@example((70,), 20, 64, "rows", "rows", True, "auto")
def test_linear_matches_torch(dtype, tokens, outputs, inputs, x_layout, layout, biased, backend):
    x = strided(x_layout, 1, *tokens, inputs, dtype=dtype)[0]
    weight, bias = strided(layout, outputs, inputs, dtype=dtype), randn(outputs, dtype=dtype) if biased else None
    for got in both_ways(ops.linear, x, weight, bias, backend=backend):
        assert_matches(got, F.linear(*wide(x, weight, bias)), dtype)


@every_dtype
def test_gemv_matches_torch(dtype):
    weight, x, bias = randn(21, 1100, dtype=dtype), randn(1100, dtype=dtype), randn(21, dtype=dtype, scale=30)
    for got in both_ways(ops.gemv, weight, x, bias):
        assert_matches(got, torch.addmv(*wide(bias, weight, x)), dtype)


@pytest.mark.parametrize("dtype", [torch.float16 if GPU else torch.float32], ids=str)
@pytest.mark.parametrize("activation", TORCH_ACTIVATIONS)
def test_an_epilogue_matches_torch(activation, dtype):
    x, weight, bias = randn(9, 32, dtype=dtype), randn(48, 32, dtype=dtype, scale=0.5), randn(48, dtype=dtype)
    expected = TORCH_ACTIVATIONS[activation](F.linear(*wide(x, weight, bias)))
    for operator, b in (ops.linear, weight), (ops.matmul, weight.T):
        for got in both_ways(operator, x, b, bias, activation=activation):
            assert_matches(got, expected, dtype)


def test_the_epilogues_gelu_is_within_a_millionth_everywhere_and_keeps_nan():
    x = torch.cat([torch.linspace(-9, 9, 1000), torch.tensor([-1e30, 1e30, torch.inf, torch.nan])]).to(DEVICE)
    with triton_kernels():
        got = ops.linear(x[:, None], torch.ones(1, 1, device=DEVICE), activation="gelu")[:, 0].cpu()
    expected = (x.double() * torch.special.ndtr(x.double())).float().cpu()
    torch.testing.assert_close(got, expected, atol=1e-6, rtol=2e-7, equal_nan=True)


@every_dtype
@few(10, on_gpu=3)
@given(
    st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((3,), (3,)), ((2, 1), (2,))]),
    st.integers(1, 70), st.integers(1, 70), st.integers(8, 70), layouts, layouts, st.booleans(),
)  # fmt: skip
@example(((2,), (2,)), 48, 32, 80, "transposed", "rows", True)
@example(((), ()), 600, 8, 70, "rows", "rows", False)  # more than one band
def test_matmul_matches_torch(dtype, batches, rows, depth, columns, a_layout, b_layout, biased):
    a = strided(a_layout, *batches[0], rows, depth, dtype=dtype)
    b, bias = (
        strided(b_layout, *batches[1], depth, columns, dtype=dtype),
        randn(columns, dtype=dtype) if biased else None,
    )
    expected = torch.matmul(*wide(a, b)) + (bias.cpu() if biased else 0)
    for backend in BACKENDS:
        for got in both_ways(ops.matmul, a, b, bias, backend=backend):
            assert_matches(got, expected, dtype)


@pytest.mark.parametrize("dtype", [on_gpu(torch.bfloat16), on_gpu(torch.float16)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(100, 768, 3072), (250, 768, 3072), (8191, 768, 3072), (1030, 200, 2056), (1030, 201, 2056), (2100, 2064, 4112)],
)
def test_each_large_tile_matches_torch(rows, depth, columns, dtype):
    x, weight = randn(rows, depth, dtype=dtype), randn(columns, depth, dtype=dtype, scale=depth**-0.5)
    bias = randn(columns, dtype=dtype)
    expected = F.gelu(F.linear(x.float(), weight.float(), bias.float()))
    assert_close(ops.linear(x, weight, bias, activation="gelu"), expected, dtype)
    assert_close(ops.matmul(x, weight.T.contiguous(), bias, activation="gelu"), expected, dtype)


def integers(layout, rows, columns):
    x = torch.randint(-128, 128, (columns, rows), dtype=torch.int8, device=DEVICE).T
    return x.contiguous() if layout == "rows" else x


@few(10, on_gpu=3)
@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 70), layouts, layouts)
def test_int8_products_match_torch(rows, depth, columns, a_layout, b_layout):
    a, b = integers(a_layout, rows, depth), integers(b_layout, depth, columns)
    for got in both_ways(ops.int8_matmul, a, b):
        assert got.dtype == torch.int32 and torch.equal(got.cpu(), a.cpu().int() @ b.cpu().int())


@pytest.mark.parametrize("layout", [on_gpu("rows"), on_gpu("transposed")])
def test_large_int8_products_match_torch(layout):
    a, b = integers("rows", 2000, 1040), integers(layout, 1040, 2064)
    assert torch.equal(ops.int8_matmul(a, b).double(), a.double() @ b.double())


def test_int8_sums_are_exact_past_the_range_of_a_floats_mantissa():
    a = torch.full((1, 1101), 127, dtype=torch.int8, device=DEVICE)
    assert [got.item() for got in both_ways(ops.int8_matmul, a, a.T)] == [1101 * 127 * 127] * 2


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@every_dtype
@few(10, on_gpu=3)
@given(
    pairs(7, 10), pairs(1, 3), pairs(1, 3), pairs(0, 2), pairs(1, 2), st.integers(1, 3), pairs(1, 18), st.booleans(),
    st.booleans(),
)  # fmt: skip
@example((7, 8), (2, 4), 1, "same", (3, 1), 1, (16, 80), True, True)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_conv2d_matches_torch(dtype, size, conv_kernel_size, stride, padding, dilation, groups, channels, biased, last):
    layout = torch.channels_last if last else torch.contiguous_format
    x = randn(2, groups * channels[0], *size, dtype=dtype).contiguous(memory_format=layout)
    weight = randn(groups * channels[1], channels[0], *conv_kernel_size, dtype=dtype)
    bias, options = randn(len(weight), dtype=dtype) if biased else None, (stride, padding, dilation, groups)
    expected = F.conv2d(*wide(x, weight, bias), *options)
    for got in both_ways(ops.conv2d, x, weight, bias, *options, backend="triton"):
        assert_matches(got, expected, dtype)
        assert got.is_contiguous(memory_format=layout) or x.shape[1] == 1
    single = ops.conv2d(x[0], weight, bias, *options).cpu()
    assert_close(single[None], expected[:1], dtype, 2e-3)  # cuDNN may round to TF32


def assert_resnet_matches(batch, size, dtype, tolerance):
    """The expected logits are computed in float64, where cuDNN cannot use TF32."""
    model = ResNetForImageClassification(ResNetConfig(num_labels=100)).to(DEVICE)
    x = randn(batch, 3, size, size, dtype=torch.float64)

    def convolve(layer, x, weight, bias):
        options = layer.stride, layer.padding, layer.dilation, layer.groups
        return ops.conv2d(x.to(dtype), weight.to(dtype), bias, *options, backend="triton").float()

    with torch.no_grad():
        expected = model.eval().double()(x).logits
        with triton_kernels(), mock.patch.object(torch.nn.Conv2d, "_conv_forward", autospec=True) as replaced:
            replaced.side_effect = convolve
            assert_close(model.float()(x.float()).logits, expected, dtype, tolerance)
    assert replaced.call_count == 53


@pytest.mark.parametrize(("dtype", "tolerance"), [on_gpu(torch.float32, 1e-4), on_gpu(torch.bfloat16, 0.05)])
def test_a_resnet_50_gives_torchs_logits(dtype, tolerance):
    assert_resnet_matches(8, 224, dtype, tolerance)


@pytest.mark.slow
@pytest.mark.skipif(GPU, reason="its tiles are for the interpreter, whose time goes by their number")
def test_a_resnet_50_gives_torchs_logits_for_a_tiny_image():
    with mock.patch("hocket.kernels.standalone.convolution.matmul_tile", return_value=Tile(64, 256, 256, 4)):
        assert_resnet_matches(1, 32, torch.float32, 1e-4)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        *(("linear", shapes) for shapes in [((0, 4), (3, 4)), ((2, 4), (0, 4)), ((2, 0), (3, 0))]),
        *(("bmm", shapes) for shapes in [((0, 2, 4), (0, 4, 3)), ((2, 2, 0), (2, 0, 3))]),
        ("conv2d", ((0, 2, 5, 5), (3, 2, 2, 2))),
    ],
)
def test_empty_inputs_give_what_torch_gives(name, shapes, backend):
    operands = [torch.ones(shape, device=DEVICE) for shape in shapes]
    for got in both_ways(getattr(ops, name), *operands, backend=backend):
        assert torch.equal(got.cpu(), getattr(torch if name == "bmm" else F, name)(*(x.cpu() for x in operands)))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ops.linear(x, x.T), ValueError, r"x must be \[2, 2\]"),
        (lambda x: ops.linear(x.half(), x), TypeError, "x must be torch.float32"),
        (lambda x: ops.linear(x, x, x[0]), ValueError, r"bias must be \[2\]"),
        (lambda x: ops.linear(x, x, x[:, 0]), ValueError, "bias must have stride 1"),
        (lambda x: ops.linear(x, x.to("meta")), ValueError, "x must be on meta"),
        (lambda x: ops.linear(x, x, activation="elu"), ValueError, "activation must be"),
        (lambda x: ops.gemv(x.T, x[:, 0]), ValueError, "weight must have stride 1"),
        (lambda x: ops.matmul(x, x), ValueError, r"b must be \[3, columns\]"),
        (lambda x: ops.matmul(x[0], x.T), ValueError, r"a must be \[rows, depth\]"),
        (lambda x: ops.matmul(x.expand(2, 2, 3), x.T.expand(3, 3, 2)), ValueError, "do not broadcast"),
        (lambda x: ops.bmm(x[None], x.T[None], backend="cublas"), ValueError, "backend must be"),
        (lambda x: ops.int8_matmul(x, x.T), TypeError, "a must be torch.int8"),
        (lambda x: ops.conv2d(x[None], x[None, None], groups=2), ValueError, "2 equal groups"),
        (lambda x: ops.conv2d(x[None], x[None, None], stride=0), ValueError, "stride must be"),
        (lambda x: ops.conv2d(x[None], x[None, None], None, 2, "same"), ValueError, "padding must be 'valid'"),
        (lambda x: ops.conv2d(x[None], x[None, None], dilation=2), ValueError, "smaller than a filter"),
    ],
)
def test_a_wrong_argument_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(torch.ones(2, 3))


def test_they_trace_with_the_shapes_and_strides_that_they_give():
    def run(x, w):
        image = x.view(-1, 2, 2, 4).permute(0, 3, 1, 2)
        return (
            ops.linear(x, w, w[0], activation="relu") + ops.gemv(w, w[1]),
            ops.matmul(x.view(-1, 1, 1, 16), w.view(2, 16, 8)),
            ops.int8_matmul(x.to(torch.int8), w.to(torch.int8)),
            ops.conv2d(image, w.view(16, 4, 2, 2), padding=1, backend="triton").permute(0, 2, 3, 1).view(-1),
        )

    compiled, w = torch.compile(run, backend="aot_eager", fullgraph=True), randn(16, 16, dtype=torch.float32)
    for tokens in 3, 5:
        x = randn(tokens, 16, dtype=torch.float32)
        torch.testing.assert_close(compiled(x, w), run(x, w))


@pytest.mark.gpu
def test_split_products_in_graphs_on_two_streams_keep_their_own_counters():
    x, weights = randn(8, 8192, dtype=torch.bfloat16), randn(2, 128, 8192, dtype=torch.bfloat16)
    expected, graphs, results = [ops.linear(x, weight) for weight in weights], [], []
    for weight in weights:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results.append([ops.linear(x, weight) for _ in range(200)])
        graphs.append(graph)
    for graph in graphs:
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.replay()
    torch.cuda.synchronize()
    assert all(torch.equal(got, one) for each, one in zip(results, expected, strict=True) for got in each)
