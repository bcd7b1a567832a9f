"""Where each tensor lies in a safetensors file. The library checks a header, and does not tell its offsets."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from safetensors import SafetensorError, safe_open

from hocket.runtime.errors import ConfigError

_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.


class StoredTensor(NamedTuple):
    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int  # In bytes from the start of the file.
    stop: int

    @property
    def nbytes(self) -> int:
        return self.stop - self.start


class _Entry(msgspec.Struct):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]  # In bytes from the end of the header.


def read_header(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors, by their stored names."""
    try:
        with path.open("rb") as file, safe_open(path, "numpy"):
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, msgspec.DecodeError) as error:
        raise ConfigError(f"{path} is truncated or damaged ({error}). Download it again.") from None
    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + length
    decoder = msgspec.json.Decoder(_Entry)
    tensors = {}
    for name, text in header.items():
        entry = decoder.decode(text)
        start, stop = entry.data_offsets
        tensors[name] = StoredTensor(
            path=path, dtype=entry.dtype, shape=entry.shape, start=data_start + start, stop=data_start + stop
        )
    return tensors
