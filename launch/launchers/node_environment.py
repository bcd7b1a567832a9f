"""The command's environment variables that ranks on other nodes need. Ray gives an actor only its node's own."""

import os
from collections.abc import Mapping
from pathlib import Path

import psutil

_LIBRARY_PREFIXES = ("NCCL_", "GLOO_", "TORCH_NCCL_", "TORCH_SYMM_MEM_", "OMP_")
_HUB_PREFIXES = ("HF_ENDPOINT", "HF_HUB_", "HF_XET_", "TRANSFORMERS_OFFLINE")
_HUB_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_XET_CACHE")


def library_settings() -> dict[str, str]:
    """The variables that configure NCCL, gloo and OpenMP."""
    return {name: value for name, value in os.environ.items() if name.startswith(_LIBRARY_PREFIXES)}


def hub_settings(model: str) -> dict[str, str]:
    """What a node needs to download `model`. It holds the token, so it must not be logged."""
    if Path(model).expanduser().is_dir():
        return {}
    from huggingface_hub import get_token  # slow to import

    settings = {name: value for name, value in os.environ.items() if name.startswith(_HUB_PREFIXES + _HUB_FOLDERS)}
    if token := get_token():
        settings["HF_TOKEN"] = token
    return settings


def adopt(settings: Mapping[str, str]) -> None:
    """Applies the command's settings on a node. What the node has set itself is left as it is."""
    # Ray gives an actor one thread, unless the raylet that started it has this variable.
    if "OMP_NUM_THREADS" not in psutil.Process(os.getppid()).environ():
        os.environ.pop("OMP_NUM_THREADS", None)
    has_own_folders = any(os.environ.get(name) for name in _HUB_FOLDERS)
    for name, value in settings.items():
        # The command's cache folder is of use only if this node can see it, and has none of its own.
        if name in _HUB_FOLDERS and (has_own_folders or not Path(value).expanduser().is_dir()):
            continue
        if not os.environ.get(name):
            os.environ[name] = value
