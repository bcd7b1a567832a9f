"""Where a checkpoint is: in a folder, or in one commit of a repository on the Hugging Face hub.

The hub's client is imported late, because that is slow and a folder does not need it.
"""

import textwrap
from pathlib import Path

from msgspec import Struct

from hocket.runtime.disks import explain_full_disk, hub_folder
from hocket.runtime.errors import ConfigError


class Location(Struct, frozen=True):
    """What a model's name meant when it was looked up. Links and branches that move later do not change it."""

    model: str  # The name that the user gave.
    folder: str  # The path on the machine that looked it up, with symbolic links resolved.
    commit: str | None = None  # None for a folder.
    partial: bool = False  # Whether the hub was out of reach, and its cache lacked some of the wanted files.

    def fetch(self, patterns: list[str]) -> Path:
        """The folder on this machine, after downloading those files of the commit. A folder needs no download."""
        if not self.commit:
            return Path(self.folder)
        from huggingface_hub import snapshot_download

        try:
            return Path(snapshot_download(self.model, revision=self.commit, allow_patterns=patterns))
        except Exception as error:  # The hub client's errors share no base class.
            wanted = textwrap.shorten(", ".join(patterns), 200, placeholder=" ...")
            raise _hub_error(f"The hub did not provide {wanted} of {self.model!r}", error) from None


def locate(model: str, patterns: list[str]) -> Location:
    """Resolves the name, and downloads the files that match `patterns`, as far as they can be had."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return Location(model=model, folder=str(path.resolve()))
    if not model or path.exists() or model.startswith(("/", ".", "~")):
        raise ConfigError(f"{model!r} is not a folder. Name the folder that holds config.json, or a model on the hub.")
    return _locate_on_hub(model, patterns)


def _locate_on_hub(model: str, patterns: list[str]) -> Location:
    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    not_found = f"{model!r} is not a folder, and the hub did not provide it"
    partial = False
    try:
        snapshot = Path(snapshot_download(model, allow_patterns=patterns))
    except LocalEntryNotFoundError as error:
        # The hub is out of reach. Another tool may have cached the files that it needed, which are fewer.
        config = try_to_load_from_cache(model, "config.json")
        if not isinstance(config, str):
            raise _hub_error(not_found, error) from None
        snapshot = Path(config).parent
        partial = True
    except Exception as error:
        raise _hub_error(not_found, error) from None
    # The cache names each snapshot's folder for its commit.
    return Location(model=model, folder=str(snapshot), commit=snapshot.name, partial=partial)


def _hub_error(problem: str, error: Exception) -> ConfigError:
    reason = " ".join(str(error).split())
    return ConfigError(explain_full_disk(error, f"{problem}: {reason}", written=hub_folder()))
