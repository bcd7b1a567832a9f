"""Makes a rank's tensors from slices of the checkpoint's, reading nothing else."""

import math
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hocket.runtime.errors import ConfigError
from hocket.workers.staging import Conveyor


class Part(NamedTuple):
    """A slice of a stored tensor: `ranges` cut its leading dimensions."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[range, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges)) * math.prod(self.shape[len(self.ranges) :])


class SafetensorsSource:
    """The files are mapped, not loaded, so the host never holds a copy of the model."""

    def __init__(self, paths: list[Path]) -> None:
        self._files: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None
            self._files.update(dict.fromkeys(file.keys(), file))
        self._unread = set(self._files)
        self._conveyor: Conveyor | None = None

    def has(self, name: str) -> bool:
        return name in self._files

    def fill(self, part: Part, out: Tensor) -> None:
        if part.name not in self._files:
            raise ConfigError(f"The checkpoint lacks the tensor {part.name}, which its config.json calls for.")
        stored = self._files[part.name].get_slice(part.name)
        if tuple(stored.get_shape()) != part.shape:
            raise ConfigError(
                f"{part.name} has shape {stored.get_shape()}, and config.json implies {list(part.shape)}."
            )
        if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise ConfigError(f"{part.name} is stored as {stored.get_dtype()}. Use the unquantized checkpoint.")
        self._unread.discard(part.name)
        if not out.is_meta and part.size:
            values = stored[tuple(slice(cut.start, cut.stop) for cut in part.ranges) or slice(None)]
            if out.is_cuda:
                self._conveyor = self._conveyor or Conveyor(out.dtype)
                self._conveyor.move(values, out.view(values.shape))
            else:
                out.view(values.shape).copy_(values)

    def check_all_used(self) -> None:
        """Leftovers mean that config.json describes another model: fewer layers, say, or no biases."""
        if unread := sorted(name for name in self._unread if not name.endswith(("inv_freq", "lm_head.weight"))):
            raise ConfigError(f"The checkpoint holds {unread[0]}, for which its config.json has no place.")


class RandomSource:
    """Norms 1, biases 0, embeddings N(0, 1), matrices N(0, 0.002). What ranks hold in common comes out equal."""

    def has(self, name: str) -> bool:
        return True

    def fill(self, part: Part, out: Tensor) -> None:
        if len(part.shape) == 1:
            out.fill_(0 if part.name.endswith("bias") else 1)
        else:
            generator = torch.Generator(out.device).manual_seed(zlib.crc32(repr(part).encode()))
            out.normal_(0, 1 if "embed" in part.name else 0.002, generator=generator)


class Weights:
    def __init__(
        self,
        source: SafetensorsSource | RandomSource,
        device: torch.device,
        dtype: torch.dtype,
        progress: Callable[[int], None] = lambda count: None,
    ) -> None:
        self.has, self.device, self.dtype = source.has, device, dtype
        self.count = 0  # numbers made so far
        self._source, self._progress = source, progress

    def tensor(self, shape: tuple[int, ...], *parts: Part) -> Tensor:
        """The parts end to end, and then zeros."""
        out, at = torch.empty(math.prod(shape), device=self.device, dtype=self.dtype), 0
        for part in parts:
            self._source.fill(part, out[at : at + part.size])
            at += part.size
        out[at:] = 0
        self.count += len(out)
        self._progress(self.count)
        return out.view(shape)
