"""Where a checkpoint is: in a folder, or in one commit of a repository on the Hugging Face hub.

The hub's client is imported late, because that is slow and a folder does not need it.
"""

import textwrap
from pathlib import Path

from msgspec import Struct

from hocket.runtime.disks import Folder, explain_full_disk, hub_folder
from hocket.runtime.errors import ConfigError


class Location(Struct, frozen=True):
    """What a model's name meant when it was looked up. Links and branches that move later do not change it."""

    model: str  # The name that the user gave.
    folder: str  # The path on the machine that looked it up, with symbolic links resolved.
    commit: str | None = None  # None for a folder.
    partial: bool = False  # Whether the hub was out of reach, and its cache lacked some of the wanted files.
    download_dir: str | None = None  # None stands for the hub client's own cache.

    def fetch(self, patterns: list[str]) -> Path:
        """The folder on this machine, after downloading those files of the commit. A folder needs no download."""
        if not self.commit:
            return Path(self.folder)
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(
                    self.model, revision=self.commit, allow_patterns=patterns, cache_dir=self.download_dir
                )
            )
        except Exception as error:  # The hub client's errors share no base class.
            wanted = textwrap.shorten(", ".join(patterns), 200, placeholder=" ...")
            raise _hub_error(f"The hub did not provide {wanted} of {self.model!r}", error, self.download_dir) from None


def locate(model: str, patterns: list[str], revision: str | None = None, download_dir: str | None = None) -> Location:
    """Resolves the name, and downloads the files that match `patterns`, as far as they can be had."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        if revision not in (None, "main"):
            raise ConfigError(f"{model!r} is a folder, so it has no revision {revision!r:.80}. Drop the revision.")
        return Location(model=model, folder=str(path.resolve()))
    if not model or path.exists() or model.startswith(("/", ".", "~")):
        raise ConfigError(f"{model!r} is not a folder. Name the folder that holds config.json, or a model on the hub.")
    if download_dir:
        download_dir = str(Path(download_dir).expanduser().absolute())  # Workers may run in another folder.
    return _locate_on_hub(model, patterns, revision, download_dir or None)


def _locate_on_hub(model: str, patterns: list[str], revision: str | None, download_dir: str | None) -> Location:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    not_found = f"{model!r} is not a folder, and the hub did not provide it"
    if revision:
        not_found += f" at the revision {revision!r:.80}"
    partial = False
    try:
        snapshot = Path(snapshot_download(model, revision=revision, allow_patterns=patterns, cache_dir=download_dir))
    except LocalEntryNotFoundError as error:
        # The hub is out of reach. Another tool may have cached the files that it needed, which are fewer.
        config = try_to_load_from_cache(model, "config.json", cache_dir=download_dir, revision=revision)
        if not isinstance(config, str):
            raise _hub_error(not_found, error, download_dir) from None
        snapshot = Path(config).parent
        partial = True
    except Exception as error:
        raise _hub_error(not_found, error, download_dir) from None
    # The cache names each snapshot's folder for its commit.
    return Location(model=model, folder=str(snapshot), commit=snapshot.name, partial=partial, download_dir=download_dir)


def _hub_error(problem: str, error: Exception, download_dir: str | None) -> ConfigError:
    reason = " ".join(str(error).split())
    written = Folder(path=download_dir, purpose="downloaded models", variable=None) if download_dir else hub_folder()
    return ConfigError(explain_full_disk(error, f"{problem}: {reason}", written=written))
