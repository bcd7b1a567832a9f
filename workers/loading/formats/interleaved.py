"""Presents experts whose gate and up rows alternate, as gpt-oss stores them, as three plain stacked matrices.

`experts.gate_up_proj` becomes `experts.gate_proj.weight` and `experts.up_proj.weight`, each of [experts, outputs,
inputs], and likewise for their biases and scales. These are views, so nothing is copied.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from hocket.runtime.errors import ConfigError

SliceOpeners = dict[str, Callable[[], Any]]  # For each tensor's name, a function that gives its safetensors slice.


class _Kind(NamedTuple):
    """A kind of stored tensor: weights, biases, packed codes or scales."""

    plain_suffix: str
    num_dimensions: int
    arrange: Callable[[Tensor], Tensor]  # This gives a view of [experts, outputs] or [experts, outputs, columns].


_STORED_NAME = re.compile(r"(.*\.experts)\.(gate_up|down)_proj(|_bias|_blocks|_scales)")
_KINDS = {
    "": _Kind(plain_suffix="weight", num_dimensions=3, arrange=lambda x: x.transpose(1, 2)),
    "_bias": _Kind(plain_suffix="bias", num_dimensions=2, arrange=lambda x: x),
    "_blocks": _Kind(plain_suffix="weight_packed", num_dimensions=4, arrange=lambda x: x.flatten(2)),
    "_scales": _Kind(plain_suffix="weight_scale", num_dimensions=3, arrange=lambda x: x),
}
# For each stored matrix, the projections within it and the outputs that each takes.
_PROJECTIONS = {
    "gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)},
    "down": {"down": slice(None)},
}


class _ProjectionView:
    """One projection's outputs of a stored tensor, with the methods of a safetensors slice."""

    def __init__(self, name: str, open_stored: Callable[[], Any], kind: _Kind, outputs: slice) -> None:
        stored = open_stored()
        shape = stored.get_shape()
        if len(shape) != kind.num_dimensions:
            raise ConfigError(f"{name} has shape {shape}, and should have {kind.num_dimensions} dimensions.")
        self._tensor = kind.arrange(stored[...])[:, outputs]
        self.get_dtype = stored.get_dtype

    def get_shape(self) -> list[int]:
        return list(self._tensor.shape)

    def __getitem__(self, index: Any) -> Tensor:
        return self._tensor[index]


def _projections_in(name: str) -> dict[str, tuple[_Kind, slice]]:
    """The plain tensors within a stored one, each with its kind and its outputs. It is empty for all but experts."""
    match = _STORED_NAME.fullmatch(name)
    if not match:
        return {}
    prefix, matrix, stored_suffix = match.groups()
    kind = _KINDS[stored_suffix]
    return {
        f"{prefix}.{projection}_proj.{kind.plain_suffix}": (kind, outputs)
        for projection, outputs in _PROJECTIONS[matrix].items()
    }


def plain_names(name: str) -> list[str]:
    """The names by which layers ask for the contents of a stored tensor."""
    return list(_projections_in(name)) or [name]


def with_plain_experts(openers: SliceOpeners) -> SliceOpeners:
    plain: SliceOpeners = {}
    for name, open_stored in openers.items():
        projections = _projections_in(name)
        if not projections:
            plain[name] = open_stored
        for plain_name, (kind, outputs) in projections.items():
            plain[plain_name] = partial(_ProjectionView, name, open_stored, kind, outputs)
    return plain
