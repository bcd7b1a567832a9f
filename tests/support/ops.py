"""Ways to run the public operators."""

import contextlib
from unittest import mock

import torch
from torch.utils._pytree import tree_map

from support.tensors import GPU


def triton_kernels():
    """Within this, operators launch their kernels: in the interpreter, if there is no GPU."""
    return contextlib.nullcontext() if GPU else mock.patch("hocket.ops._operator.runs_triton", lambda x: True)


def both_ways(operator, *arguments, **options):
    """The kernel's result, and then the twin's, which runs on copies on the CPU."""
    copies = tree_map(lambda x: x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x, (arguments, options))
    with triton_kernels():
        yield operator(*arguments, **options)
    yield operator(*copies[0], **copies[1])
