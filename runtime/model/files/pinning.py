"""Ties an engine to the weights that it started with, on every node and after every restart.

The front end takes a digest of each weights file, and a worker loads only files with those digests. Reading hundreds of
gigabytes for that would double the time of a start, so the digest of a large file covers its header and samples of its
tensors. On the front end's own machine such a file must also keep its modification time.
"""

import contextlib
import hashlib
import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.files.headers import read_header
from hocket.runtime.model.files.location import Location

SAMPLE_BYTES = 16 * 2**10
SAMPLES = 4096  # For a whole checkpoint, so one of up to 64 MiB is read in full.
_FEWEST_SAMPLES = 16  # For each file.
_READERS = 16  # On network storage, each sample waits for a round trip.


class PinnedFile(Struct, frozen=True):
    name: str  # The file's name within the checkpoint.
    path: str  # Its path on the front end's machine, with symbolic links resolved.
    samples: int
    digest: bytes
    disk: str  # The machine and the file system that `modified_ns` is valid on.
    modified_ns: int | None  # None if the digest or the hub's commit already vouches for every byte.


class PinnedWeights(Struct, frozen=True):
    location: Location
    named_folder: str  # An absolute path with its links unresolved, since another node may resolve them differently.
    files: tuple[PinnedFile, ...]

    @contextlib.contextmanager
    def verified(self) -> Iterator[list[Path]]:
        """This machine's copies of the files, which must not change before the block ends."""
        folders = self._other_folders()
        stamps = {}

        def find(file: PinnedFile) -> Path:
            candidates = [Path(file.path), *(folder / file.name for folder in folders)]
            present = list(dict.fromkeys(path.resolve() for path in candidates if path.is_file()))
            for path in present:
                stamps[path] = _stamp(path)
                if _is_unchanged(file, path):
                    return path
            raise _changed(present[0]) if present else self._missing(file, folders)

        with ThreadPoolExecutor(_READERS) as pool:
            paths = list(pool.map(find, self.files))
        yield paths
        for path in paths:
            if not path.is_file() or _stamp(path) != stamps[path]:
                raise ConfigError(f"{path} changed while it was being loaded.")

    def _other_folders(self) -> list[Path]:
        """Where a node looks for a file that is not at the front end's path."""
        if not self.location.commit:
            return [Path(self.named_folder), Path(self.location.model).expanduser()]
        if all(Path(file.path).is_file() for file in self.files):
            return []
        return [self.location.fetch([file.name for file in self.files])]

    def _missing(self, file: PinnedFile, folders: list[Path]) -> ConfigError:
        if not any(folder.is_dir() for folder in folders):
            return ConfigError(f"{self.location.model!r} is not a folder. Each node needs the checkpoint at that path.")
        return ConfigError(f"{file.name}, which this engine started with, is missing from {folders[0]}.")


def pin_weights(location: Location, names: list[str]) -> PinnedWeights:
    samples = max(_FEWEST_SAMPLES, SAMPLES // len(names))

    def pin(name: str) -> PinnedFile:
        path = Path(location.folder, name).resolve()
        status = path.stat()
        vouched_for = bool(location.commit) or status.st_size <= samples * SAMPLE_BYTES
        return PinnedFile(
            name=name,
            path=str(path),
            samples=samples,
            digest=_digest(path, samples),
            disk=_disk(status),
            modified_ns=None if vouched_for else status.st_mtime_ns,
        )

    with ThreadPoolExecutor(_READERS) as pool:
        files = tuple(pool.map(pin, names))
    return PinnedWeights(location=location, named_folder=str(Path(location.model).expanduser().absolute()), files=files)


def _is_unchanged(file: PinnedFile, path: Path) -> bool:
    status = path.stat()
    if file.modified_ns is not None and _disk(status) == file.disk and status.st_mtime_ns != file.modified_ns:
        return False
    return _digest(path, file.samples) == file.digest


def _changed(path: Path) -> ConfigError:
    return ConfigError(
        f"The weights in {path} differ from those that this engine started with. Put that file back as it was, on "
        "every node, or start the engine again to serve the new one."
    )


def _disk(status: os.stat_result) -> str:
    return f"{socket.gethostname()} {status.st_dev}"


def _stamp(path: Path) -> tuple[int, int, int]:
    """Writing to the file, or replacing it, changes this."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _digest(path: Path, samples: int) -> bytes:
    digest = hashlib.sha256()
    ranges = _sampled_ranges(path, samples)
    with path.open("rb", buffering=0) as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        for start, length in ranges:  # The kernel then fetches them side by side.
            os.posix_fadvise(file.fileno(), start, length, os.POSIX_FADV_WILLNEED)
        for start, length in ranges:
            digest.update(os.pread(file.fileno(), length, start))
    return digest.digest()


def _sampled_ranges(path: Path, samples: int) -> list[tuple[int, int]]:
    """The start and length of what the digest covers: all of a small file, or else the header and the samples."""
    tensors = sorted((tensor for tensor in read_header(path).values() if tensor.nbytes), key=lambda each: each.start)
    size = path.stat().st_size
    if size <= samples * SAMPLE_BYTES or not tensors:
        return [(0, size)]
    if len(tensors) > samples:
        tensors = [tensors[i * len(tensors) // samples] for i in range(samples)]
    ranges = [(0, tensors[0].start)]
    for tensor in tensors:
        count = min(samples // len(tensors), -(-tensor.nbytes // SAMPLE_BYTES))
        ranges += [(tensor.start + i * tensor.nbytes // count, SAMPLE_BYTES) for i in range(count)]
    return ranges
