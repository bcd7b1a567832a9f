"""Experts as gpt-oss stores them, seen as three stacked matrices of [experts, outputs, inputs]. Nothing is copied."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from hocket.runtime.errors import ConfigError

Slices = dict[str, Callable[[], Any]]
_STORED = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
# Each kind's name, its number of dimensions, and the way to have its outputs in the second
_KINDS: dict[str, tuple[str, int, Callable[[Tensor], Tensor]]] = {
    "": ("weight", 3, lambda x: x.transpose(1, 2)),
    "_bias": ("bias", 2, lambda x: x),
    "_blocks": ("weight_packed", 4, lambda x: x.flatten(2)),
    "_scales": ("weight_scale", 3, lambda x: x),
}
_OUTPUTS = {"gate_up": dict(gate=slice(0, None, 2), up=slice(1, None, 2)), "down": dict(down=slice(None))}


class _View:
    """In the manner of safetensors' slices."""

    def __init__(self, name: str, stored: Callable[[], Any], kind: str, outputs: slice) -> None:
        whole, (_, dimensions, arrange) = stored(), _KINDS[kind]
        if len(whole.get_shape()) != dimensions:
            raise ConfigError(f"{name} has shape {whole.get_shape()}, and should have {dimensions} dimensions.")
        self._tensor, self.get_dtype = arrange(whole[...])[:, outputs], whole.get_dtype

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor[index]


def _halves(name: str) -> dict[str, tuple[str, slice]]:
    """The plain tensors within a stored one, each with its kind and its outputs. Empty unless it holds experts."""
    found = _STORED.fullmatch(name)
    if not found:
        return {}
    block, matrix, kind = found.groups()
    return {f"{block}.{half}_proj.{_KINDS[kind][0]}": (kind, outputs) for half, outputs in _OUTPUTS[matrix].items()}


def plain_names(name: str) -> list[str]:
    return list(_halves(name)) or [name]


def with_plain_experts(tensors: Slices) -> Slices:
    plain: Slices = {}
    for name, stored in tensors.items():
        halves = _halves(name)
        for half, (kind, outputs) in halves.items():
            plain[half] = partial(_View, name, stored, kind, outputs)
        if not halves:
            plain[name] = stored
    return plain
