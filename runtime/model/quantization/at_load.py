"""Applies --quantization, which quantizes a checkpoint's weights while they are loaded."""

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.rules import HEAD, PROJECTIONS, Rules, resolve
from hocket.runtime.model.quantization.schemes import AT_LOAD
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions


def quantize_at_load(shape: ModelShape, options: EngineOptions) -> ModelShape:
    """Naming the kind of quantization that a checkpoint already has changes nothing."""
    if not options.quantization:
        return shape
    stored = shape.quantization
    if options.quantization not in AT_LOAD:
        if stored and not options.quantize_head:
            return shape
        raise ConfigError(
            f"hocket reads {options.quantization} checkpoints, but cannot quantize to that format. "
            f"Use such a checkpoint as it is, or give --quantization one of {', '.join(AT_LOAD)}."
        )
    wanted = AT_LOAD[options.quantization]
    if not stored:
        rules = [(PROJECTIONS, wanted), (HEAD, wanted if options.quantize_head else None)]
        return replace(shape, quantization=resolve(Rules("Quantized at load", rules), shape))
    # The MX formats have the same codes as fp8 and nvfp4, but their e8m0 scales make them other kinds.
    has_wanted = any(scheme.code == wanted.code and scheme.scale != "e8m0" for scheme in stored.schemes)
    if has_wanted and not options.quantize_head:
        return shape
    flags = f"--quantization {options.quantization}"
    if options.quantize_head:
        flags += " --quantize-head"
    raise ConfigError(f"{options.model} is already quantized ({stored.name}). Drop {flags}.")
