"""Decodes the parts of a `ModelShape` whose class msgspec cannot tell from their annotations."""

from typing import Any

import msgspec

from hocket.runtime.model.specs.table import AttentionKind, FeedForwardKind


def decode_kind(protocol: type, fields: Any) -> Any:
    """The `dec_hook` for every message that holds a `ModelShape`."""
    return msgspec.convert(fields, AttentionKind | FeedForwardKind)
