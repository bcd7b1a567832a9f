"""Decodes the parts of a `ModelShape` that are annotated with a protocol, so that msgspec does not know their class."""

import functools
import operator
from typing import Any

import msgspec

from hocket.runtime.model.specs.table import BLOCK_KINDS


def decode_kind(protocol: type, fields: Any) -> Any:
    """The `dec_hook` for every message that holds a `ModelShape`. The tag among the `fields` selects the class."""
    any_kind = functools.reduce(operator.or_, BLOCK_KINDS)
    return msgspec.convert(fields, any_kind)
