"""Kernel tests run in Triton's interpreter in float32, or on a GPU in every dtype and at real sizes too."""

import pytest
import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float16] if GPU else [torch.float32], ids=str
)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def randn(*shape, dtype, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32, device=DEVICE)


def exact(value):
    """A float32 copy of the tensors in `value`, for the twin."""
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True)
    if isinstance(value, list):
        return list(map(exact, value))
    return type(value)(*map(exact, value)) if hasattr(value, "_fields") else value


def assert_close(got, expected, dtype, at_least=0.0):
    """Row by row, so that one wrong token cannot hide among many right ones."""
    assert got.shape == expected.shape
    got, expected = got.flatten(1).double(), expected.flatten(1).double()
    errors = (got - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-9)
    assert errors.max() < max(at_least, {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}[dtype])
