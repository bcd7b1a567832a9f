"""Loads a rank's tensors. A layer names the slices of the checkpoint that it wants, and only those are read."""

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
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import own_name, wanted_name
from hocket.workers.loading.formats.interleaved import plain_names, with_plain_experts
from hocket.workers.loading.formats.table import CACHE_SCALES
from hocket.workers.loading.read_ahead import ReadAhead
from hocket.workers.staging import PinnedUploader

AnyWeight = TypeVar("AnyWeight", bound=Weight)
# A checkpoint may hold these without the model using them: copies of tied tensors, heads for training, and constants.
_IGNORED_PREFIXES = ("lm_head.", "encoder.embed_tokens.", "decoder.embed_tokens.", "cls.", "pooler.")
_IGNORED_SUFFIXES = ("inv_freq", "position_ids", "token_type_ids", "EncDecAttention.relative_attention_bias.weight")
# Tools put the scales of the KV cache beside the matrices of attention or under one, even one that the model lacks.
_CACHE_SCALE = re.compile(rf".*attn\.(\w+\.)?({'|'.join(CACHE_SCALES)})")


class TensorSlice(NamedTuple):
    """A slice of the checkpoint's tensor `name`, which has `shape`. `ranges` select along its leading dimensions."""

    name: str
    shape: tuple[int, ...]
    ranges: tuple[Any, ...] = ()  # For a quantized tensor, rows and columns may also be listed in tensors.

    @property
    def size(self) -> int:
        """The number of elements in the slice."""
        sliced_lengths = [len(indices) for indices in self.ranges]
        whole_lengths = self.shape[len(self.ranges) :]
        return math.prod(sliced_lengths) * math.prod(whole_lengths)

    def extent(self, transposed: bool = False) -> tuple[float, float]:
        """Where the slice starts and ends, as fractions of the stored tensor, whose last two axes may be swapped."""
        axes = list(zip(self.ranges, self.shape, strict=False))
        if transposed:
            axes[-2:] = axes[-1], axes[-2]
        start = 0.0
        width = 1.0
        for indices, length in axes:
            if not isinstance(indices, range):
                break  # Listed rows may lie anywhere.
            start += width * indices.start / length
            width *= len(indices) / length
            if len(indices) > 1:  # Later axes narrow each of these rows, but hardly the stretch that they cover.
                break
        return start, start + width


class SafetensorsSource:
    """A checkpoint's tensors. The files are mapped, not loaded, so the host never holds a copy of the model."""

    def __init__(self, paths: list[Path], shape: ModelShape | None = None) -> None:
        """With a shape, it has only the text model's tensors, each named and laid out as the layers ask for it."""
        self._openers: dict[str, Callable[[], Any]] = {}  # Each function opens a tensor as a safetensors slice.
        self._tensors: dict[str, StoredTensor] = {}
        for path in paths:
            header = read_header(path)
            file = safe_open(path, "pt")
            for stored_name, tensor in header.items():
                name = wanted_name(own_name(stored_name), shape) if shape else own_name(stored_name)
                if name is None:  # This leaves out a vision tower, for example.
                    continue
                self._openers[name] = functools.partial(file.get_slice, stored_name)
                self._tensors[name] = tensor
        self._interleaved = bool(shape and shape.experts and shape.experts.interleaved)
        if self._interleaved:
            self._openers = with_plain_experts(self._openers)
            self._tensors = {plain: tensor for name, tensor in self._tensors.items() for plain in plain_names(name)}
        if shape and shape.tied_head and self.has("lm_head.weight"):
            # Of two tied tensors, a checkpoint may keep either.
            embedding = f"{shape.kind.embedding_module}.weight"
            self._openers.setdefault(embedding, self._openers["lm_head.weight"])
            self._tensors.setdefault(embedding, self._tensors["lm_head.weight"])
        self._unread = set(self._openers)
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
        return name in self._openers

    def has_matrix(self, name: str) -> bool:
        """Whether the checkpoint has this `.weight`, under its own name or that of a quantized format."""
        return self.has(name) or self.has(f"{name}_packed") or self.has(name.replace(".weight", ".qweight"))

    def slice(self, name: str) -> Any:
        """Opens a tensor as a safetensors slice, and marks it as used."""
        if name not in self._openers:
            raise ConfigError(f"The checkpoint lacks the tensor {name}, which its config.json calls for.")
        self._unread.discard(name)
        return self._openers[name]()

    def skip(self, prefix: str) -> None:
        """Marks the tensors whose names start with `prefix` as used, without reading them."""
        self._unread = {name for name in self._unread if not name.startswith(prefix)}

    def module(self, matrix: TensorSlice) -> "StoredModule":
        return StoredModule(self, matrix)

    def fill(self, wanted: TensorSlice, out: Tensor) -> None:
        """Copies a slice of an unquantized tensor into the flat tensor `out`."""
        stored = self.slice(wanted.name)
        if tuple(stored.get_shape()) != wanted.shape:
            raise ConfigError(
                f"{wanted.name} has shape {stored.get_shape()}, and config.json implies {list(wanted.shape)}."
            )
        if stored.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            raise ConfigError(f"{wanted.name} is stored as {stored.get_dtype()}, and config.json does not say how.")
        if out.is_meta or not wanted.size:
            return

        # Interleaved experts are stored as [experts, inputs, outputs].
        is_transposed = self._interleaved and len(wanted.shape) == 3
        self.prefetch(wanted.name, wanted.extent(transposed=is_transposed))
        index = tuple(slice(indices.start, indices.stop) for indices in wanted.ranges)
        values = stored[index or slice(None)]
        if out.is_cuda and len(wanted.shape) > 1:
            self._uploader = self._uploader or PinnedUploader(out.dtype)
            self._uploader.move(values, out.view(values.shape))
        else:
            out.view(values.shape).copy_(values)

    def check_all_used(self) -> None:
        """Leftovers mean that config.json describes another model: fewer layers, say, or no biases."""
        unread = sorted(name for name in self._unread if not _may_be_unused(name))
        if unread:
            raise ConfigError(f"The checkpoint holds {unread[0]}, for which its config.json has no place.")


def _may_be_unused(name: str) -> bool:
    return name.startswith(_IGNORED_PREFIXES) or name.endswith(_IGNORED_SUFFIXES) or bool(_CACHE_SCALE.fullmatch(name))


class StoredModule:
    """The `Module` through which a format's reader gets a matrix's tensors. Of stacked experts, it shows only one."""

    def __init__(self, source: SafetensorsSource, matrix: TensorSlice) -> None:
        self.name = matrix.name.removesuffix(".weight")
        self.outputs, self.inputs = matrix.shape[-2:]
        self._expert_dims = list(matrix.shape[:-2])  # This is [experts] if they are stacked, and empty otherwise.
        self._source = source
        self._matrix = matrix

    def has(self, suffix: str) -> bool:
        return self._source.has(self._name(suffix))

    def get(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        name = self._name(suffix)
        stored = self._source.slice(name)
        found = stored.get_shape()
        allowed = [[*self._expert_dims, *shape] for shape in shapes]
        if allowed and found not in allowed:
            raise ConfigError(f"{name} has shape {found}, and config.json implies {allowed[0]}.")
        if found[: len(self._expert_dims)] != self._expert_dims:
            raise ConfigError(f"{name} has shape {found}, and config.json implies {self._expert_dims}.")
        index = self._matrix.ranges[0].start if self._expert_dims else ...
        tensor: Tensor = stored[index]
        if tensor.dtype not in dtypes:
            raise ConfigError(f"{name} is stored as {stored.get_dtype()}, and its format calls for {dtypes[0]}.")
        # GPTQ and AWQ store [inputs, outputs], and the other formats [outputs, inputs].
        self._source.prefetch(name, self._matrix.extent(transposed=self.has("qweight")))
        return tensor

    def skip(self, *suffixes: str) -> None:
        for suffix in suffixes:
            if self.has(suffix):
                self._source.slice(self._name(suffix))

    def _name(self, suffix: str) -> str:
        return self._matrix.name if suffix == "weight" else f"{self.name}.{suffix}"


class RandomSource:
    """The weights of `--load-format dummy`: norms are 1, biases 0, embeddings N(0, 1) and matrices N(0, 0.002)."""

    def has_matrix(self, name: str) -> bool:
        return True

    def skip(self, prefix: str) -> None:
        pass

    def fill(self, wanted: TensorSlice, out: Tensor) -> None:
        if wanted.name.endswith("bias"):
            out.fill_(0)
        elif len(wanted.shape) == 1:
            out.fill_(1)
        else:
            # The seed depends only on the slice, so ranks that hold the same slice get the same values.
            seed = zlib.crc32(repr(wanted).encode())
            generator = torch.Generator(out.device).manual_seed(seed)
            std = 1 if "embed" in wanted.name else 0.002
            out.normal_(0, std, generator=generator)


@contextlib.contextmanager
def open_source(pinned: PinnedWeights | None, shape: ModelShape) -> Iterator[SafetensorsSource | RandomSource]:
    """Opens the weights that the engine started with. Raises if this machine's files differ, or change meanwhile."""
    if pinned is None:
        yield RandomSource()
        return
    with pinned.verified() as paths, contextlib.closing(SafetensorsSource(paths, shape)) as source:
        yield source


class Weights:
    """Makes a rank's tensors on its device, and counts their bytes for the progress bar."""

    def __init__(
        self,
        source: SafetensorsSource | RandomSource,
        device: torch.device,
        dtype: torch.dtype,
        progress: Callable[[int], None] = lambda done: None,
        eight_bit: frozenset[str] = frozenset(),
    ) -> None:
        """`eight_bit` has the codes that the device can multiply by 8-bit activations."""
        self.source = source
        self.device = device
        self.dtype = dtype
        self.eight_bit = eight_bit
        self.bytes = 0  # The size of all weights that have been kept so far.
        self._progress = progress

    def tensor(self, shape: tuple[int, ...], *slices: TensorSlice, float32: bool = False) -> Tensor:
        """Makes a tensor that holds the slices end to end, and then zeros. Only a vector may ask for `float32`."""
        dtype = torch.float32 if float32 else self.dtype
        out = torch.empty(math.prod(shape), device=self.device, dtype=dtype)
        offset = 0
        for wanted in slices:
            self.source.fill(wanted, out[offset : offset + wanted.size])
            offset += wanted.size
        out[offset:] = 0
        return self.keep(out.view(shape))

    def scratch(self, matrix: TensorSlice) -> Tensor:
        """Loads a matrix without counting it, since it is about to be quantized or joined with others."""
        rows, columns = matrix.ranges[-2:]
        out = torch.empty(len(rows), len(columns), device=self.device, dtype=self.dtype)
        self.source.fill(matrix, out.view(-1))
        return out

    def keep(self, weight: AnyWeight) -> AnyWeight:
        """Counts a finished weight, and returns it."""
        self.bytes += weight.nbytes
        self._progress(self.bytes)
        return weight
