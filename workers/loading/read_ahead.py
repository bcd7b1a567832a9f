"""Brings the weights that a rank is about to use into the page cache, in large reads on several threads.

Weights are copied out of mapped files. Left alone, each page fault would wait for a small read of its own, which
crawls on network storage. The pages stay the kernel's to evict, so the process holds no copy of the model.
"""

import contextlib
import os
import re
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from hocket.runtime.model.files.headers import StoredTensor

BLOCK_BYTES = 4 * 2**20  # Files are read in aligned blocks, so small neighbouring tensors share a read.
_ADVICE_BYTES = 2**20  # The kernel cuts longer advice down to the largest request that the device takes.
_READERS = 8
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class ReadAhead:
    """A rank takes the same slices from each of its layers. So while it loads one layer, the next is being read."""

    def __init__(self, tensors: Mapping[str, StoredTensor], layers: range) -> None:
        self._tensors = tensors
        self._layers = layers
        self._pool = ThreadPoolExecutor(_READERS, "hocket-read-ahead")
        self._blocks: dict[tuple[Path, int], Future[None]] = {}

    def wait_for(self, name: str, start: float, stop: float) -> None:
        """Returns once a slice of the tensor is in memory. `start` and `stop` are fractions of the tensor's bytes."""
        reads = self._request(self._tensors[name], start, stop)
        if following := self._in_a_later_layer(name):
            self._request(following, start, stop)
        for read in reads:
            read.result()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _request(self, tensor: StoredTensor, start: float, stop: float) -> list[Future[None]]:
        first_byte = tensor.start + int(start * tensor.nbytes)
        end_byte = tensor.start + int(stop * tensor.nbytes)
        reads = []
        for offset in range(first_byte - first_byte % BLOCK_BYTES, end_byte, BLOCK_BYTES):
            if (tensor.path, offset) not in self._blocks:
                self._blocks[tensor.path, offset] = self._pool.submit(read_block, tensor.path, offset)
            reads.append(self._blocks[tensor.path, offset])
        return reads

    def _in_a_later_layer(self, name: str) -> StoredTensor | None:
        """The next of this rank's tensors that has the same name but for its layer."""
        number = _LAYER_NUMBER.search(name)
        if not number:
            return None
        for layer in range(int(number[0]) + 1, self._layers.stop):
            if tensor := self._tensors.get(f"{name[: number.start()]}{layer}{name[number.end() :]}"):
                return tensor
        return None


def read_block(path: Path, offset: int) -> None:
    # Where a file system refuses these calls, the mapping still reads the block.
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        pieces = range(offset, offset + BLOCK_BYTES, _ADVICE_BYTES)
        if all(_is_cached(file.fileno(), start + _ADVICE_BYTES - 1) for start in pieces):
            return
        for start in pieces:
            os.posix_fadvise(file.fileno(), start, _ADVICE_BYTES, os.POSIX_FADV_WILLNEED)
        # Sending the pages to /dev/null waits for them, and copies nothing.
        with open(os.devnull, "wb", buffering=0) as nowhere:
            os.sendfile(nowhere.fileno(), file.fileno(), offset, BLOCK_BYTES)


def _is_cached(descriptor: int, offset: int) -> bool:
    """Whether that byte is in the page cache. False if the file system cannot tell."""
    if not hasattr(os, "RWF_NOWAIT"):  # Pythons that were built for old systems lack it, as conda's does.
        return False
    try:
        return os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT) == 1
    except OSError:
        return False
