"""Finds a checkpoint's safetensors files, downloads them, and lists their tensors."""

import contextlib
from pathlib import Path

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.files.headers import read_header
from hocket.runtime.model.files.location import Location
from hocket.runtime.model.files.tied_head import Tensors
from hocket.runtime.model.tensor_names import own_name

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"


def indexed_files(folder: Path) -> dict[str, str]:
    """The file of each tensor. It is empty if the weights are in one file."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {}
    files: dict[str, str] = ConfigFile.read(folder / INDEX).get("weight_map", dict[str, str])
    return files


def fetch_weights(location: Location) -> list[str]:
    """Downloads the weights files that are missing, and returns the names of all."""
    folder = Path(location.folder)
    names = _file_names(folder)
    if not all((folder / name).is_file() for name in names):
        location.fetch(names)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"The weights file {name} is missing from {folder}. Only safetensors are read.")
    return names


def stored_tensors(folder: Path) -> Tensors:
    """The tensors that are known without a download. Damaged files are ignored here, since a plan needs no weights."""
    tensors = {}
    for name in _file_names(folder):
        with contextlib.suppress(ConfigError):
            tensors.update(read_header(folder / name))
    names = indexed_files(folder) | tensors
    return {own_name(name): tensors.get(name) for name in names}


def _file_names(folder: Path) -> list[str]:
    return sorted(set(indexed_files(folder).values())) or [WEIGHTS]
