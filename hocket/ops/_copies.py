"""Copies. Each writes into `out` and returns it.

Their checks ask where and how memory is held, which no tracer knows, so they run inside the operators. On the CPU they
are plain torch, which passes gradients on.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.types import Number

from hocket.kernels import copying
from hocket.ops._operator import choose, operator

_CONVERTIBLE = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


def fill(out: Tensor, value: float) -> Tensor:
    """Sets every element of `out`, which may have any strides."""
    _fill(out, value)
    return out


def copy(
    out: Tensor, source: Tensor, *, out_offset: Tensor | None = None, source_offset: Tensor | None = None
) -> Tensor:
    """Copies `source`, which is broadcast and converted, into `out`.

    An offset is a tensor of one integer, read when the copy runs, that moves its tensor by so many elements within its
    storage. If either tensor would leave its storage, nothing is copied.
    """
    _copy(out, source, out_offset, source_offset)
    return out


def copy_pages(
    out: Tensor, source: Tensor, out_pages: Tensor | None = None, source_pages: Tensor | None = None, *, dim: int = 0
) -> Tensor:
    """`out[out_pages] = source[source_pages]` along `dim`, where None takes all pages in order.

    A pair with a number that names no page, such as -1, is skipped.
    """
    _copy_pages(out, source, out_pages, source_pages, dim)
    return out


def gather_pages(out: Tensor, source: Tensor, pages: Tensor, *, dim: int = 0) -> Tensor:
    """`out[:] = source[pages]` along `dim`."""
    return copy_pages(out, source, None, pages, dim=dim)


def scatter_pages(out: Tensor, source: Tensor, pages: Tensor, *, dim: int = 0) -> Tensor:
    """`out[pages] = source` along `dim`."""
    return copy_pages(out, source, pages, None, dim=dim)


@operator(lambda *_: None, writes=["out"], refuses_backward=False)
def _fill(out: Tensor, value: Number) -> None:
    _check(out, out)
    _run(copying.fill, copying.fill_torch, out, value)


@operator(lambda *_: None, writes=["out"], refuses_backward=False)
def _copy(out: Tensor, source: Tensor, out_offset: Tensor | None, source_offset: Tensor | None) -> None:
    _check(out, source, out_offset=out_offset, source_offset=source_offset)
    if any(offset is not None and offset.numel() != 1 for offset in (out_offset, source_offset)):
        raise ValueError("An offset must hold one number.")
    trailing_sizes = zip(source.shape[::-1], out.shape[::-1], strict=False)
    if source.ndim > out.ndim or any(size not in (1, wanted) for size, wanted in trailing_sizes):
        raise ValueError(f"source is {list(source.shape)}, which does not broadcast to out's {list(out.shape)}.")
    _run(copying.copy, copying.copy_torch, out, source.expand(out.shape), out_offset, source_offset)


@operator(lambda *_: None, writes=["out"], refuses_backward=False)
def _copy_pages(out: Tensor, source: Tensor, out_pages: Tensor | None, source_pages: Tensor | None, dim: int) -> None:
    _check(out, source, out_pages=out_pages, source_pages=source_pages)
    out = out.movedim(dim, 0)
    source = source.movedim(dim, 0)
    if any(pages is not None and (pages.ndim != 1 or not pages.is_contiguous()) for pages in (out_pages, source_pages)):
        raise ValueError("A list of pages must be contiguous, with one dimension.")
    if out.shape[1:] != source.shape[1:]:
        raise ValueError(f"A page of out is {list(out.shape[1:])}, and one of source is {list(source.shape[1:])}.")
    num_written = len(out if out_pages is None else out_pages)
    num_read = len(source if source_pages is None else source_pages)
    if num_written != num_read:
        raise ValueError(f"{num_read} pages would be read, and {num_written} written.")
    _run(copying.copy_pages, copying.copy_pages_torch, out, source, out_pages, source_pages)


def _check(out: Tensor, source: Tensor, **indices: Tensor | None) -> None:
    for x in out, source:
        if x.itemsize > 8 or x.is_conj() or x.is_neg():
            raise TypeError(f"Elements must be stored as they are, in at most 8 bytes. These {x.dtype} are not.")
    if out.dtype != source.dtype and not {out.dtype, source.dtype} <= _CONVERTIBLE:
        raise TypeError(f"{source.dtype} cannot be converted to {out.dtype}.")
    if out.numel() and any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError("out is expanded, so several of its elements share one place.")
    for name, index in indices.items():
        if index is not None and not (isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)):
            raise TypeError(f"{name} must be a tensor of int32 or int64.")


def _reachable_from(device: torch.device, x: Tensor) -> bool:
    return x.device == device or (x.is_cpu and (x.is_pinned() or not x.numel()))


def _run(kernel: Callable[..., None], reference: Callable[..., None], *arguments: Tensor | float | None) -> None:
    """Runs the kernel if any tensor is on a GPU, and the torch reference if all are on the CPU."""
    tensors = [x for x in arguments if isinstance(x, Tensor)]
    deciding = next((x for x in tensors if not x.is_cpu), tensors[0])
    run = choose(deciding, kernel, reference)
    all_reachable = all(_reachable_from(deciding.device, x) for x in tensors)
    unknown_device = run is reference and not deciding.is_cpu
    if not all_reachable or unknown_device:
        raise ValueError("All tensors must be on the CPU, or else on one GPU or in pinned memory.")
    run(*arguments)
