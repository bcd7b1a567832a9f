"""Names a full disk. Ray, compilers and downloads report one as a time-out, a crash or a bare error number."""

import errno
import os
from pathlib import Path
from typing import NamedTuple

from hocket.runtime.errors import ConfigError

LEAST_FREE_BYTES = 4 * 2**20
LEAST_FREE_FILES = 64
_NO_SPACE = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
_IS_FULL = "is on a full disk"


class Folder(NamedTuple):
    """A folder that a start writes to."""

    path: str
    purpose: str
    variable: str | None  # The environment variable that moves the folder.

    def is_full(self) -> bool:
        path = Path(self.path).absolute()
        # The folder may not exist yet. It will be on the disk of its nearest ancestor.
        nearest = next(folder for folder in (path, *path.parents) if os.path.exists(folder))
        try:
            disk = os.statvfs(nearest)
        except OSError:
            return False
        # Some file systems report no size, or no count of files.
        lacks_bytes = disk.f_blocks > 0 and disk.f_bavail * disk.f_frsize < LEAST_FREE_BYTES
        lacks_files = disk.f_files > 0 and disk.f_favail < LEAST_FREE_FILES
        return lacks_bytes or lacks_files

    def complaint(self) -> str:
        remedy = f"Make room there, or set {self.variable} to another folder." if self.variable else "Make room there."
        return f"{self.path}, which holds {self.purpose}, {_IS_FULL}. {remedy}"


def ray_folder() -> Folder:
    path = os.environ.get("RAY_TMPDIR") or _temporary_folder().path
    return Folder(path=path, purpose="Ray's temporary files", variable="RAY_TMPDIR")


def hub_folder() -> Folder:
    from huggingface_hub import constants  # slow to import

    return Folder(path=constants.HF_HUB_CACHE, purpose="downloaded models", variable="HF_HUB_CACHE")


def _temporary_folder() -> Folder:
    return Folder(path=os.environ.get("TMPDIR") or "/tmp", purpose="temporary files", variable="TMPDIR")


def _triton_folder() -> Folder:
    home = os.environ.get("TRITON_HOME") or os.path.expanduser("~")
    path = os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache")
    return Folder(path=path, purpose="Triton's compiled kernels", variable="TRITON_CACHE_DIR")


def check_room(folder: Folder) -> None:
    if folder.is_full():
        raise ConfigError(folder.complaint())


def explain_full_disk(error: Exception, text: str, written: Folder | None = None) -> str:
    """Returns `text`, the message of `error`, followed by the folders of this machine that are full.

    `written` is the folder that the failed work wrote to, if the caller knows it. A failed write is often cleaned up,
    and a quota does not show in the free space, so its disk may not look full.
    """
    says_no_space = any(words in text for words in _NO_SPACE)
    names_another_cause = isinstance(error, ConfigError) and not says_no_space
    if _IS_FULL in text or names_another_cause:
        return text
    shared_memory = Folder(path="/dev/shm", purpose="shared memory", variable=None)
    suspects = [written] if written else [ray_folder(), _temporary_folder(), _triton_folder(), shared_memory]
    folders = {folder.path: folder for folder in suspects}
    complaints = [folder.complaint() for folder in folders.values() if folder.is_full()]
    if says_no_space and not complaints:
        guess = f"One of {', '.join(folders)} {_IS_FULL}, or over its quota."
        complaints = [written.complaint() if written else guess]
    return " ".join([f"{text.rstrip('.')}.", *complaints]) if complaints else text
