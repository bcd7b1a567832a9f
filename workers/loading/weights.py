"""Makes a rank's tensors from slices of the checkpoint's, reading nothing else."""

import contextlib
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor

from hocket.kernels.quant.matrix import Weight
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.files.headers import StoredTensor, read_header
from hocket.runtime.model.files.pinning import PinnedWeights
from hocket.runtime.model.files.tied_head import embedding_module
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import other_part, own_name
from hocket.workers.loading.formats.interleaved import plain_names, with_plain_experts
from hocket.workers.loading.formats.table import CACHE_SCALES
from hocket.workers.loading.read_ahead import ReadAhead
from hocket.workers.staging import PinnedUploader

AnyWeight = TypeVar("AnyWeight", bound=Weight)
# Copies of tied tensors, heads for training, and constants.
_SPARE_STARTS = "lm_head.", "encoder.embed_tokens.", "decoder.embed_tokens.", "cls.", "pooler."
_SPARE_ENDS = "inv_freq", "position_ids", "token_type_ids", "EncDecAttention.relative_attention_bias.weight"
# Tools put the scales of the KV cache beside the matrices of attention or under one, even one that the model lacks.
_CACHE_SCALE = re.compile(rf".*attn\.(\w+\.)?({'|'.join(CACHE_SCALES)})")


class TensorSlice(NamedTuple):
    """A slice of a stored tensor: `ranges` cut its leading dimensions."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[Any, ...] = ()  # For a quantized tensor, rows and columns may also be listed in tensors.

    @property
    def size(self) -> int:
        return math.prod(map(len, self.ranges)) * math.prod(self.shape[len(self.ranges) :])

    def extent(self, transposed: bool = False) -> tuple[float, float]:
        """Where the slice starts and ends, as fractions of the stored tensor, whose last two axes may be swapped."""
        axes = list(zip(self.ranges, self.shape, strict=False))
        if transposed:
            axes[-2:] = axes[-1], axes[-2]
        start = 0.0
        width = 1.0
        for cut, length in axes:
            if not isinstance(cut, range):
                break  # Listed rows may lie anywhere.
            start += width * cut.start / length
            width *= len(cut) / length
            if len(cut) > 1:
                break
        return start, start + width


class SafetensorsSource:
    """The files are mapped, not loaded, so the host never holds a copy of the model."""

    def __init__(self, paths: list[Path], shape: ModelShape | None = None) -> None:
        """With a shape, it has only the text model's tensors, each named and laid out as the layers ask for it."""
        self._files: dict[str, Callable[[], Any]] = {}
        self._tensors: dict[str, StoredTensor] = {}
        for path in paths:
            header = read_header(path)
            file = safe_open(path, "pt")
            for stored_name, tensor in header.items():
                name = own_name(stored_name)
                if not (shape and other_part(name, shape)):
                    self._files[name] = functools.partial(file.get_slice, stored_name)
                    self._tensors[name] = tensor
        self._interleaved = bool(shape and shape.experts and shape.experts.interleaved)
        if self._interleaved:
            self._files = with_plain_experts(self._files)
            self._tensors = {plain: tensor for name, tensor in self._tensors.items() for plain in plain_names(name)}
        if shape and shape.tied_head and self.has("lm_head.weight"):
            # Of two tied tensors, a checkpoint may keep either.
            embedding = f"{embedding_module(shape)}.weight"
            self._files.setdefault(embedding, self._files["lm_head.weight"])
            self._tensors.setdefault(embedding, self._tensors["lm_head.weight"])
        self._unread = set(self._files)
        self._uploader: PinnedUploader | None = None
        self._read_ahead: ReadAhead | None = None

    def start_reading_ahead(self, layers: range) -> None:
        self._read_ahead = ReadAhead(self._tensors, layers)

    def prefetch(self, name: str, extent: tuple[float, float]) -> None:
        """Returns once that extent of the tensor can be copied without waiting for storage."""
        if self._read_ahead:
            self._read_ahead.wait_for(name, *extent)

    def close(self) -> None:
        if self._read_ahead:
            self._read_ahead.close()

    def has(self, name: str) -> bool:
        return name in self._files

    def has_matrix(self, name: str) -> bool:
        return any(map(self.has, (name, name + "_packed", name.replace(".weight", ".qweight"))))

    def slice(self, name: str) -> Any:
        if name not in self._files:
            raise ConfigError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        self._unread.discard(name)
        return self._files[name]()

    def module(self, part: TensorSlice) -> "StoredModule":
        return StoredModule(self, part)

    def fill(self, part: TensorSlice, out: Tensor) -> None:
        stored = self.slice(part.name)
        if tuple(stored.get_shape()) != part.shape:
            raise ConfigError(
                f"{part.name} has shape {stored.get_shape()}, and config.json implies {list(part.shape)}."
            )
        if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise ConfigError(f"{part.name} is stored as {stored.get_dtype()}, and config.json does not say how.")
        if not out.is_meta and part.size:
            self.prefetch(part.name, part.extent(transposed=self._interleaved and len(part.shape) == 3))
            values = stored[tuple(slice(cut.start, cut.stop) for cut in part.ranges) or slice(None)]
            if out.is_cuda and len(part.shape) > 1:
                self._uploader = self._uploader or PinnedUploader(out.dtype)
                self._uploader.move(values, out.view(values.shape))
            else:
                out.view(values.shape).copy_(values)

    def check_all_used(self) -> None:
        """Leftovers mean that config.json describes another model: fewer layers, say, or no biases."""
        if unread := sorted(name for name in self._unread if not _is_spare(name)):
            raise ConfigError(f"The checkpoint holds {unread[0]}, for which its config.json has no place.")


def _is_spare(name: str) -> bool:
    return name.startswith(_SPARE_STARTS) or name.endswith(_SPARE_ENDS) or bool(_CACHE_SCALE.fullmatch(name))


class StoredModule:
    """The tensors of a part's matrix, as a format's reader asks for them. Of stacked ones it sees one expert's."""

    def __init__(self, source: SafetensorsSource, part: TensorSlice) -> None:
        self.name, (*self._stack, self.outputs, self.inputs) = part.name.removesuffix(".weight"), part.shape
        self._source, self._part = source, part

    def has(self, suffix: str) -> bool:
        return self._source.has(self._name(suffix))

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = self._name(suffix)
        stored = self._source.slice(name)
        found, allowed = stored.get_shape(), [[*self._stack, *shape] for shape in shapes]
        if (allowed and found not in allowed) or found[: len(self._stack)] != self._stack:
            raise ConfigError(f"{name} has shape {found}, and config.json implies {(allowed or [self._stack])[0]}.")
        tensor: Tensor = stored[self._part.ranges[0].start] if self._stack else stored[...]
        if tensor.dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {stored.get_dtype()}, and its format calls for {dtypes[0]}.")
        # GPTQ and AWQ store [inputs, outputs], and the other formats [outputs, inputs].
        self._source.prefetch(name, self._part.extent(transposed=self.has("qweight")))
        return tensor

    def skip(self, *suffixes: str) -> None:
        for suffix in filter(self.has, suffixes):
            self._source.slice(self._name(suffix))

    def _name(self, suffix: str) -> str:
        return self._part.name if suffix == "weight" else f"{self.name}.{suffix}"


class RandomSource:
    """Norms 1, biases 0, embeddings N(0, 1), matrices N(0, 0.002). What ranks hold in common comes out equal."""

    def has_matrix(self, name: str) -> bool:
        return True

    def fill(self, part: TensorSlice, out: Tensor) -> None:
        if len(part.shape) == 1 or part.name.endswith("bias"):
            out.fill_(0 if part.name.endswith("bias") else 1)
        else:
            generator = torch.Generator(out.device).manual_seed(zlib.crc32(repr(part).encode()))
            out.normal_(0, 1 if "embed" in part.name else 0.002, generator=generator)


@contextlib.contextmanager
def open_source(pinned: PinnedWeights | None, shape: ModelShape) -> Iterator[SafetensorsSource | RandomSource]:
    """The weights that the engine started with. It raises if this machine's files differ, or change meanwhile."""
    if pinned is None:
        yield RandomSource()
        return
    with pinned.verified() as paths, contextlib.closing(SafetensorsSource(paths, shape)) as source:
        yield source


class Weights:
    def __init__(
        self,
        source: SafetensorsSource | RandomSource,
        device: torch.device,
        dtype: torch.dtype,
        progress: Callable[[int], None] = lambda done: None,
        eight_bit: frozenset[str] = frozenset(),
    ) -> None:
        """`eight_bit` has the codes that the device can multiply by 8-bit activations."""
        self.source, self.device, self.dtype, self.eight_bit = source, device, dtype, eight_bit
        self.bytes = 0  # made so far
        self._progress = progress

    def tensor(self, shape: tuple[int, ...], *parts: TensorSlice, float32: bool = False) -> Tensor:
        """The parts end to end, and then zeros. Only vectors may be wider than the model's dtype."""
        out, at = torch.empty(math.prod(shape), device=self.device, dtype=torch.float32 if float32 else self.dtype), 0
        for part in parts:
            self.source.fill(part, out[at : at + part.size])
            at += part.size
        out[at:] = 0
        return self.keep(out.view(shape))

    def scratch(self, part: TensorSlice) -> Tensor:
        """A matrix that is not counted, since it is only on its way."""
        out = torch.empty(*map(len, part.ranges[-2:]), device=self.device, dtype=self.dtype)
        self.source.fill(part, out.view(-1))
        return out

    def keep(self, weight: AnyWeight) -> AnyWeight:
        self.bytes += weight.nbytes
        self._progress(self.bytes)
        return weight
