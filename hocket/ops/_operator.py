"""Makes a function that launches kernels into an operator that torch can trace."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from hocket.kernels.device.info import independent_launches

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F")


def runs_triton(x: Tensor) -> bool:
    return x.is_cuda


def choose(x: Tensor, kernel: F, twin: F) -> F:
    return kernel if runs_triton(x) else twin


def operator(
    results: Callable[..., Any], writes: Sequence[str] = (), refuses_backward: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """`results` takes the same arguments, and makes empty tensors like those that are returned. `writes` names the
    arguments that change.

    Only torch's tracers and autograd, which refuses a backward pass, go through its dispatcher, as that takes longer
    than a launch.
    """

    def define(run: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(run)
        def launch(*arguments: Any, **options: Any) -> Any:
            gpu = next((x.device.index for x in arguments if isinstance(x, Tensor) and x.is_cuda), -1)
            with independent_launches(), torch.cuda.device(gpu):
                return run(*arguments, **options)

        traced = torch.library.custom_op(f"hocket::{run.__name__.lstrip('_')}", launch, mutates_args=writes)
        traced.register_fake(results)

        def call(*arguments: P.args, **options: P.kwargs) -> R:
            seen = torch.compiler.is_compiling() or (
                refuses_backward
                and torch.is_grad_enabled()
                and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)
            )
            result: R = (traced if seen else launch)(*arguments, **options)
            return result

        return call

    return define
