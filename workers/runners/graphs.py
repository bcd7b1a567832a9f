"""CUDA graphs that share one pool of memory."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor


class Graphs:
    """Because they share memory, a graph's result lasts only until the next replay of any of them."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any]] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __len__(self) -> int:
        return len(self._graphs)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._graphs

    def capture(self, key: Hashable, run: Callable[[], Tensor | None]) -> None:
        """Callers capture their largest graph first, so that the others fit in the memory that it used."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            # NCCL's watchdog thread keeps calling CUDA during the capture, which the default mode would forbid.
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            result = run()
            graph.capture_end()
        self._graphs[key] = (graph, None if result is None else _unowned(result))

    def replay(self, key: Hashable) -> Any:
        """Returns what the captured function returned."""
        graph, result = self._graphs[key]
        graph.replay()
        return result


def _unowned(x: Tensor) -> Tensor:
    """Returns a view of `x` that does not keep its memory allocated, so that the next graph can use that memory."""

    class Memory:
        __cuda_array_interface__ = {  # noqa: RUF012
            "shape": (x.untyped_storage().nbytes(),),
            "typestr": "|u1",
            "data": (x.untyped_storage().data_ptr(), False),
            "version": 2,
        }

    memory = torch.as_tensor(Memory(), device=x.device).view(x.dtype)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())
