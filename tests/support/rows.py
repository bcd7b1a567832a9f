"""For the tests of operators that work along the last dimension."""

from functools import partial

import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st
from torch.utils._pytree import tree_map

from support.tensors import GPU, assert_close

TORCH_ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
}
leading = st.sampled_from([(5,), (2, 1, 3), (), (1,), (3, 0), (3, 2)])


def few(examples, on_gpu):
    """On a GPU nearly each is another variant to compile."""
    return settings(max_examples=on_gpu if GPU else examples)


def wide(x):
    return None if x is None else x.to("cpu", torch.float64, copy=True)


def assert_rows_close(got, expected, dtype, at_least=0.0):
    assert (got.shape, got.dtype) == (expected.shape, dtype)
    if got.numel():
        assert_close(*(x.cpu().reshape(-1, x.shape[-1]) for x in (got, expected)), dtype, at_least)


def assert_compiles(function, *arguments):
    """Compiled, it returns and writes the same, and the tracer foresees the layouts of its results."""

    def run(each):
        results = each(*(copies := tree_map(torch.clone, arguments)))
        return results, copies

    def with_layouts(*inputs):
        return [(x, x.shape, x.stride(), x.element_size()) for x in function(*inputs)]

    compiled = torch.compile(with_layouts, backend="aot_eager", fullgraph=True, dynamic=False)
    torch.testing.assert_close(run(compiled), run(with_layouts), rtol=0, atol=0)
