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


def choose(x: Tensor, kernel: F, torch_reference: F) -> F:
    """Returns the Triton kernel for a tensor on a GPU, and otherwise its torch reference."""
    return kernel if runs_triton(x) else torch_reference


def _gpu_index(arguments: Sequence[object]) -> int:
    """Returns the device of the first tensor that is on a GPU, or -1, which leaves the current device as it is."""
    for argument in arguments:
        if isinstance(argument, Tensor) and argument.is_cuda:
            return argument.device.index
    return -1


def _needs_grad(arguments: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def operator(
    results: Callable[..., Any], writes: Sequence[str] = (), refuses_backward: bool = True
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that registers a function as the custom operator `hocket::<name>`. Pass its tensors by position.

    `results` takes the same arguments, and makes empty tensors like those that the function returns. `writes` names
    the arguments that it changes.

    torch's dispatcher takes longer than a launch. So a call goes through it only when it is traced, or when autograd
    must see it in order to refuse a backward pass.
    """

    def define(run: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(run)
        def launch(*arguments: Any, **options: Any) -> Any:
            with independent_launches(), torch.cuda.device(_gpu_index(arguments)):
                return run(*arguments, **options)

        name = run.__name__.lstrip("_")
        custom_op = torch.library.custom_op(f"hocket::{name}", launch, mutates_args=writes)
        custom_op.register_fake(results)

        def call(*arguments: P.args, **options: P.kwargs) -> R:
            needs_dispatcher = torch.compiler.is_compiling() or (refuses_backward and _needs_grad(arguments))
            function = custom_op if needs_dispatcher else launch
            result: R = function(*arguments, **options)
            return result

        return call

    return define
