import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from hocket import ops
from support.ops import both_ways
from support.rows import TORCH_ACTIVATIONS, assert_compiles, assert_rows_close, few, leading, wide
from support.tensors import DEVICE, every_dtype, randn

widths = st.sampled_from([7, 48, 2100])


@every_dtype
@pytest.mark.parametrize("name", ["silu", "gelu", "gelu_tanh"])
@few(6, on_gpu=2)
@given(leading, widths)
def test_a_gate_is_the_activated_first_half_times_the_second(dtype, name, outer, width):
    x = randn(*outer, 2 * width, dtype=dtype, scale=2)
    expected = TORCH_ACTIVATIONS[name](wide(x)[..., :width]) * wide(x)[..., width:]
    options = {"gelu_tanh": dict(approximate="tanh")}.get(name, {})
    for got in both_ways(ops.silu_and_mul if name == "silu" else ops.gelu_and_mul, x, **options):
        assert_rows_close(got, expected, dtype)


@every_dtype
@pytest.mark.parametrize("name", TORCH_ACTIVATIONS)
@few(5, on_gpu=1)
@given(leading, widths, st.sampled_from([True, False]), st.sampled_from([1.0, 0.01]))
def test_an_activation_follows_its_bias(dtype, name, outer, width, biased, scale):
    x, bias = randn(*outer, width, dtype=dtype, scale=scale), randn(width, dtype=dtype, scale=scale)
    for got in both_ways(ops.bias_activation, x, bias if biased else None, activation=name):
        assert_rows_close(got, TORCH_ACTIVATIONS[name](wide(x) + wide(bias) * biased), dtype)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TORCH_ACTIVATIONS)
def test_huge_and_tiny_numbers_and_nan_are_activated_as_in_torch(name):
    x = torch.tensor([-1e4, -90, -0.126, -1e-6, 0, 1e-12, 0.124, 90, 1e4, torch.nan], device=DEVICE)
    for got in both_ways(ops.bias_activation, x, activation=name):
        torch.testing.assert_close(wide(got), TORCH_ACTIVATIONS[name](wide(x)), rtol=2e-5, atol=1e-30, equal_nan=True)


@every_dtype
@few(12, on_gpu=4)
@given(leading, widths, st.booleans())
def test_a_sum_may_have_a_bias(dtype, outer, width, biased):
    (x, other), bias = randn(2, *outer, width, dtype=dtype), randn(width, dtype=torch.float32)
    for got in both_ways(ops.add, x, other, bias=bias if biased else None):
        assert_rows_close(got, wide(x) + wide(other) + wide(bias) * biased, dtype)


def test_they_work_compiled():
    def layer(x, bias):
        gated = ops.silu_and_mul(x), ops.gelu_and_mul(x, approximate="tanh")
        return *gated, ops.add(*gated, bias=bias), ops.bias_activation(gated[0], bias, activation="relu")

    assert_compiles(layer, randn(2, 3, 96, dtype=torch.float32), randn(48, dtype=torch.float32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.silu_and_mul(x[0, :3]), "as many ups as gates"),
        (lambda x: ops.silu_and_mul(x[:, :2]), "x must have stride 2"),
        (lambda x: ops.silu_and_mul(x[0, 0]), "at least one dimension"),
        (lambda x: ops.gelu_and_mul(x.long()), "x must be torch.float32"),
        (lambda x: ops.gelu_and_mul(x, approximate="fast"), "approximate must be"),
        (lambda x: ops.bias_activation(x, activation="elu"), "activation must be"),
        (lambda x: ops.bias_activation(x, x[0, :3], activation="relu"), r"bias must be \[4\]"),
        (lambda x: ops.add(x, x.half()), "other must be torch.float32"),
        (lambda x: ops.add(x, x.T), "other must have stride"),
        (lambda x: ops.add(x, x.to("meta")), "other must be on"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(4, 4, device=DEVICE))
