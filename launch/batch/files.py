"""The two files of a batch. The nth line of the output answers the nth request, which is how a run resumes."""

import codecs
import contextlib
import fcntl
import hashlib
import io
import os
import pathlib
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import msgspec

from hocket.runtime.errors import ConfigError

MAX_LINE_CHARACTERS = 2**25  # It matches the limit on the body of an HTTP request.
_BYTE_ORDER_MARK = "\ufeff"


@dataclass(frozen=True)
class InputLine:
    number: int  # It counts from 1, and includes blank lines.
    content: bytes | None  # This is None if the line is too long to read.
    # The id of the line's result. It is a hash of the line and the model, so a later run can tell whose result it is.
    result_id: str


def count_requests(path: str) -> int | None:
    """Returns None for a pipe or a terminal, which can be read only once."""
    if pathlib.Path(path).is_fifo() or pathlib.Path(path).is_char_device():
        return None
    return sum(1 for _ in _numbered_lines(path))


def read_requests(path: str, model: str) -> Generator[InputLine, None, None]:
    for number, text in _numbered_lines(path):
        # Bytes that were not valid Unicode stay invalid, so that the line gets an error.
        content = None if text is None else text.encode(errors="surrogatepass")
        digest = hashlib.blake2b(os.fsencode(f"{model} {number} "), digest_size=16)
        digest.update(content or b"")
        yield InputLine(number=number, content=content, result_id=f"batch_req_{digest.hexdigest()}")


def _numbered_lines(path: str) -> Iterator[tuple[int, str | None]]:
    """Yields each line that is not blank, or None in place of one that is too long."""
    try:
        with open(path, "rb") as raw, _as_text(raw) as file:
            number = 0
            while line := file.readline(MAX_LINE_CHARACTERS):
                number += 1
                if _is_cut_short(line):
                    while _is_cut_short(file.readline(MAX_LINE_CHARACTERS)):
                        pass
                    yield number, None
                # Files that were joined may have a mark at the start of each part.
                elif text := line.removeprefix(_BYTE_ORDER_MARK).strip():
                    yield number, text
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"Cannot read {path}: {error}.") from None


def _as_text(raw: io.BufferedReader) -> io.TextIOWrapper:
    if raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return io.TextIOWrapper(raw, encoding="utf-16", errors="surrogatepass", newline="\n")
    return io.TextIOWrapper(raw, encoding="utf-8", errors="surrogateescape", newline="\n")


def _is_cut_short(line: str) -> bool:
    return len(line) == MAX_LINE_CHARACTERS and not line.endswith("\n")


class _SavedResult(msgspec.Struct):
    id: str
    error: Any


class OutputFile:
    """Appends results, and counts them along with those of earlier runs."""

    def __init__(self, path: str, file: BinaryIO) -> None:
        self.path = path
        self.num_results = 0
        self.num_errors = 0
        self._file = file

    def resume(self, requests: Iterator[InputLine]) -> InputLine | None:
        """Skips the requests that have their results, and returns the first that has none.

        A last line that was only partly written is removed. A file with anything else in it is refused, and left alone.
        """
        if not os.path.isfile(self.path):
            return next(requests, None)
        with open(self.path, "rb") as saved:
            for line in saved:
                request = next(requests, None)
                if request and self._is_torn_result(line, request):
                    self._file.truncate(saved.tell() - len(line))
                    return request
                self._count_saved(line, request)
        return next(requests, None)

    def write(self, result: dict[str, Any]) -> None:
        unwritten = memoryview(msgspec.json.encode(result) + b"\n")
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except BrokenPipeError:
            raise
        except OSError as error:
            raise ConfigError(f"Cannot write {self.path}: {error}. The same command resumes from here.") from None
        self.num_results += 1
        self.num_errors += result["error"] is not None

    @staticmethod
    def _is_torn_result(line: bytes, request: InputLine) -> bool:
        opening = b'{"id":"%s"' % request.result_id.encode()
        written = line.rstrip(b"\0")  # After a power cut, a file may end in zeros.
        return not line.endswith(b"\n") and opening.startswith(written[: len(opening)])

    def _count_saved(self, line: bytes, request: InputLine | None) -> None:
        try:
            result = msgspec.json.decode(line, type=_SavedResult)
        except (ValueError, msgspec.DecodeError, RecursionError):
            result = None
        if not result or not request or result.id != request.result_id:
            raise ConfigError(
                f"Line {self.num_results + 1} of {self.path} is not a result of this input and model, so the batch "
                "cannot resume there. Remove the file, or choose another --output-file."
            )
        self.num_results += 1
        self.num_errors += result.error is not None


@contextlib.contextmanager
def open_output(path: str) -> Iterator[OutputFile]:
    """The file has no buffer, so a result outlives the process as soon as it is written."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "ab", buffering=0))
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error}.") from None
        try:
            if os.path.isfile(path):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Choose another --output-file.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield OutputFile(path, file)
