from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from hocket import ops
from support.ops import both_ways, triton_kernels
from support.rows import TORCH_ACTIVATIONS, assert_compiles, assert_rows_close, few, leading, wide
from support.tensors import DEVICE, assert_close, every_dtype, on_gpu, randn

widths = st.sampled_from([384, 21, 4100])
residuals = st.sampled_from(["updated", "read", None])
activations = st.sampled_from([None, "silu"])


def row_norms(kind, dtype, shape, residual, affine, activation, codes=None):
    """Each way's result beside torch's, after a look at what it left in its inputs."""
    x, other = randn(*shape, dtype=dtype) + 1, randn(*shape, dtype=dtype) if residual else None
    gains = [randn(shape[-1], dtype=dtype) if affine else None for _ in range(1 + (kind == "layer_norm"))]
    before, total = (wide(x), wide(other)), wide(x) + (wide(other) if residual else 0)
    expected = TORCH_ACTIVATIONS[activation](getattr(F, kind)(total, shape[-1:], *map(wide, gains), eps=0.1))
    operator = getattr(ops, kind + "_quantized" if codes else kind)
    options = dict(dtype=codes) if codes else {}

    def run(x, other, *gains):
        fused = dict(residual=other, update_residual=residual == "updated", activation=activation)
        got = operator(x, *gains, eps=0.1, **fused, **options)
        assert torch.equal(wide(x), before[0])
        if residual:
            assert_rows_close(other, total if residual == "updated" else before[1], dtype)
        return got, expected

    return both_ways(run, x, other, *gains)


@every_dtype
@pytest.mark.parametrize("kind", ["rms_norm", "layer_norm"])
@few(25, on_gpu=5)
@given(leading, widths, residuals, st.sampled_from([True, False]), activations)
def test_a_norm_of_rows_is_torchs(dtype, kind, outer, width, residual, affine, activation):
    for got, expected in row_norms(kind, dtype, (*outer, width), residual, affine, activation):
        assert_rows_close(got, expected, dtype)


@every_dtype
@pytest.mark.parametrize(("codes", "largest"), [(torch.int8, 127), (torch.float8_e4m3fn, 448)], ids=["int8", "fp8"])
@few(15, on_gpu=3)
@given(st.sampled_from(["layer_norm", "rms_norm"]), leading, widths, residuals, st.sampled_from([None, "sigmoid"]))
def test_each_code_is_the_nearest_to_torchs_norm(dtype, codes, largest, kind, outer, width, residual, activation):
    for (got, scales), expected in row_norms(kind, dtype, (*outer, width), residual, True, activation, codes=codes):
        steps = expected.abs().amax(-1, keepdim=True) / largest
        assert_rows_close(scales, steps, torch.float32)
        exact = expected / steps
        nearest = exact.round() if codes == torch.int8 else exact.float().to(codes).double()
        assert (got.dtype, got.shape) == (codes, expected.shape)
        assert ((got.cpu().double() - exact).abs() <= (nearest - exact).abs() + 0.01).all()


@every_dtype
@few(16, on_gpu=3)
@given(
    st.sampled_from([(2, 70, 5, 4), (1, 6, 33, 35), (3, 10, 48), (3, 30), (0, 4, 3), (1, 4, 2, 3, 5)]),
    *[st.booleans()] * 3,
    activations,
)
@example((1, 4, 9000), False, True, True, "silu")
@example((2, 4, 24, 24), True, True, True, "silu")
def test_a_group_norm_is_torchs_and_keeps_the_layout(dtype, shape, last, added, affine, activation):
    def image():
        x = randn(*shape, dtype=dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if last else x

    x, residual = image(), image() if added else None
    x += torch.linspace(-2, 2, x[:1].numel(), device=DEVICE).view_as(x[:1])  # so that channels and splits differ
    gains = [randn(shape[1], dtype=dtype) if affine else None for _ in range(2)]
    expected = torch.group_norm(wide(x) + (wide(residual) if added else 0), 2, *map(wide, gains), 0.1)
    for got in both_ways(ops.group_norm, x, 2, *gains, eps=0.1, residual=residual, activation=activation):
        assert_rows_close(got.flatten(1), TORCH_ACTIVATIONS[activation](expected).flatten(1), dtype)
        assert got.shape == shape and got.movedim(1, -1 if last else 1).is_contiguous()


@pytest.mark.parametrize(
    ("shape", "groups", "layout"),
    [
        ((1, 1100, 1, 1), 1, torch.contiguous_format),
        on_gpu((2, 128, 1024, 520), 32, torch.channels_last),
        on_gpu((2, 320, 250, 250), 32, torch.contiguous_format),
    ],
)
def test_large_groups_far_from_zero_keep_their_variance(shape, groups, layout):
    x = (randn(*shape, dtype=torch.float32) + 1000).contiguous(memory_format=layout)
    with triton_kernels():
        got = ops.group_norm(x, groups)
    assert (got - F.group_norm(x - 1000, groups)).abs().max() < 2e-3


@pytest.mark.parametrize(
    ("shape", "groups", "lag", "dtype"),
    [
        ((2, 4, 2100), 2, 2**14, torch.float32),
        on_gpu((8, 320, 128, 128), 32, 2**23, torch.bfloat16),
        on_gpu((2, 256, 300, 301), 32, 2**23, torch.float16),
        on_gpu((2, 512, 256, 256), 16, 2**13, torch.bfloat16),
    ],
)
def test_groups_that_lie_in_one_piece_are_read_once(shape, groups, lag, dtype):
    (x, residual), (weight, bias) = randn(2, *shape, dtype=dtype), randn(2, shape[1], dtype=dtype)
    x += torch.linspace(-9, 9, x.numel(), device=DEVICE).view_as(x)  # so that tiles and groups differ
    expected = F.silu(F.group_norm(x.float() + residual, groups, weight.float(), bias.float()))
    with (
        triton_kernels(),
        mock.patch("hocket.kernels.standalone.group_norm_one_pass.LAG_BYTES", lag),
        mock.patch("hocket.kernels.standalone.group_norm._channel_moments", None),
    ):
        got = ops.group_norm(x, groups, weight, bias, residual=residual, activation="silu")
    assert_close(got.view(shape[0] * groups, -1), expected.view(shape[0] * groups, -1), dtype)


def test_they_work_compiled():
    def layer(x, stream, weight):
        normed = ops.rms_norm(x, weight, residual=stream, update_residual=True)
        codes, scales = ops.layer_norm_quantized(normed, weight, weight, dtype=torch.int8, residual=x)
        return normed, codes, scales, ops.group_norm(x.mT, 3, weight, activation="silu")

    assert_compiles(layer, *randn(2, 2, 5, 21, dtype=torch.float32), randn(21, dtype=torch.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.rms_norm(x.mT), "x must have stride"),
        (lambda x: ops.rms_norm(x.new_empty(32769)), "rows of 1 to 32768"),
        (lambda x: ops.rms_norm(x, x[0]), r"weight must be \[4\]"),
        (lambda x: ops.rms_norm(x, update_residual=True), "residual must be a tensor"),
        (lambda x: ops.rms_norm(x, residual=x.mT), "residual must have stride"),
        (lambda x: ops.layer_norm(x, residual=x.half()), "residual must be torch.float32"),
        (lambda x: ops.layer_norm(x, None, x[0, 0].to("meta")), "bias must be on"),
        (lambda x: ops.layer_norm(x, activation="elu"), "activation must be"),
        (lambda x: ops.rms_norm_quantized(x, dtype=torch.uint8), "dtype must be"),
        (lambda x: ops.layer_norm_quantized(x, dtype=None), "dtype must be"),
        (lambda x: ops.group_norm(x[0, 0], 2), r"x must be \[batch"),
        (lambda x: ops.group_norm(x, 3), "num_groups must divide"),
        (lambda x: ops.group_norm(x[:, :2], 2), "contiguous or channels-last"),
        (lambda x: ops.group_norm(x, 2, residual=x.mT), "residual must be laid out"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(2, 4, 4, device=DEVICE))
