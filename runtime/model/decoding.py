"""Decodes the parts of a `ModelShape` that are annotated with a protocol, so that msgspec does not know their class."""

import functools
import operator
from typing import Any

import msgspec

from hocket.runtime.model.kinds.decoder import DecoderKind
from hocket.runtime.model.kinds.encoder_decoder import EncoderDecoderKind
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.shape import ModelKind
from hocket.runtime.model.specs.table import BLOCK_KINDS

_MODEL_KINDS: list[type[ModelKind]] = [DecoderKind, PoolingKind, EncoderDecoderKind]


def decode_kind(protocol: type, fields: Any) -> Any:
    """The `dec_hook` for every message that holds a `ModelShape`. The tag among the `fields` selects the class."""
    classes = _MODEL_KINDS if protocol is ModelKind else BLOCK_KINDS
    any_kind = functools.reduce(operator.or_, classes)
    return msgspec.convert(fields, any_kind)
