"""Reads a config's RoPE settings, and turns each kind of scaling into a factor for every frequency."""

import logging
import math
from collections.abc import Callable
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Positive, Size, absent, require
from hocket.runtime.model.specs.rope import RopeShape

log = logging.getLogger("hocket")


def read_rope(
    config: ConfigFile, head_dim: int, positions: int, default_theta: float, default_rotary_factor: float | None = None
) -> RopeShape:
    """Without `default_rotary_factor`, the family rotates all of a head, and a config may not say otherwise."""
    kind, settings = _settings(config)
    rotary_factor = settings.get("partial_rotary_factor", Positive, default_rotary_factor or 1)
    rotary_dim = int(head_dim * rotary_factor)
    family_allows = default_rotary_factor is not None or rotary_factor == 1
    if not family_allows or rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ConfigError(f"partial_rotary_factor {rotary_factor:g} in {config.name} is not supported for this model.")
    theta = settings.get("rope_theta", Positive, None)
    if theta is None:
        log.warning("%s has no rope_theta; using its family's, %g.", config.name, default_theta)
        theta = default_theta
    if theta <= 1:
        raise ConfigError(f"rope_theta in {config.name} must be above 1, not {theta}.")
    return SCALINGS[kind](settings, theta, rotary_dim, positions)


def softmax_gain(config: ConfigFile) -> float:
    """The factor by which MLA multiplies its scores when the context is scaled."""
    kind, settings = _settings(config)
    mscale = 0 if kind == "default" else settings.get("mscale_all_dim", float, 0)
    if not mscale:
        return 1.0
    return _yarn_gain(settings.get("factor", Positive), mscale) ** 2


def _settings(config: ConfigFile) -> tuple[str, ConfigFile]:
    """The kind of scaling, and a config that has all RoPE settings at its top level."""
    # Newer files nest everything under rope_parameters. A rope_scaling that a user adds by hand takes precedence.
    parameters = config.get("rope_parameters", dict[str, Any], {})
    scaling = config.get("rope_scaling", dict[str, Any], {})
    if any(isinstance(value, dict) for value in (parameters | scaling).values()):
        raise ConfigError(f"rope_parameters in {config.name} differ by kind of layer, which this family cannot do.")
    settings = ConfigFile(config.name, config.values | parameters | scaling)
    # For this one key, transformers prefers the outer value.
    if trained_length := config.get("original_max_position_embeddings", Size, None):
        settings.values["original_max_position_embeddings"] = trained_length
    absent(settings, "llama_4_scaling", "llama_4_scaling_beta")
    kind = ConfigFile(config.name, scaling or parameters).get("rope_type|type", str, "default")
    if kind not in SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} in {config.name} is not supported. These are: {', '.join(SCALINGS)}.")
    return kind, settings


def _default(settings: ConfigFile, theta: float, rotary_dim: int, positions: int) -> RopeShape:
    return RopeShape(theta, frequency_scales=(1.0,) * (rotary_dim // 2))


def _linear(settings: ConfigFile, theta: float, rotary_dim: int, positions: int) -> RopeShape:
    factor = settings.get("factor", Positive)
    trained_length = settings.get("original_max_position_embeddings", Size, positions)
    scales = (1 / factor,) * (rotary_dim // 2)
    return RopeShape(theta, frequency_scales=scales, scaled_context=int(trained_length * factor))


def _llama3(settings: ConfigFile, theta: float, rotary_dim: int, positions: int) -> RopeShape:
    factor = settings.get("factor", Positive)
    low = settings.get("low_freq_factor", Positive)
    high = settings.get("high_freq_factor", Positive)
    trained_length = settings.get("original_max_position_embeddings", Size, positions)
    scales = []
    for channel in range(0, rotary_dim, 2):
        rotations = trained_length * theta ** (-channel / rotary_dim) / math.tau
        scales.append(_blend(factor, (rotations - low) / max(high - low, 1e-9)))
    return RopeShape(theta, frequency_scales=tuple(scales))


def _yarn(settings: ConfigFile, theta: float, rotary_dim: int, positions: int) -> RopeShape:
    trained_length = settings.get("original_max_position_embeddings", Size, positions)
    factor = settings.get("factor", Positive, positions / trained_length)
    require(settings, extrapolation_factor=1, apply_yarn_scaling=True)

    def pair_with(rotations: float) -> float:
        """The channel pair that rotates so many times within the trained length."""
        return rotary_dim / 2 * math.log(trained_length / (rotations * math.tau), theta)

    # Pairs before the ramp keep their frequency, and pairs after it are scaled fully.
    ramp_start = pair_with(settings.get("beta_fast", Positive, 32))
    ramp_end = pair_with(settings.get("beta_slow", Positive, 1))
    if settings.get("truncate", bool, True):
        ramp_start = math.floor(ramp_start)
        ramp_end = math.ceil(ramp_end)
    ramp_start = max(ramp_start, 0)
    ramp_end = min(ramp_end, rotary_dim - 1)
    ramp_length = (ramp_end - ramp_start) or 1e-3
    scales = tuple(_blend(factor, 1 - (pair - ramp_start) / ramp_length) for pair in range(rotary_dim // 2))

    mscale = settings.get("mscale", float, 0)
    mscale_all_dim = settings.get("mscale_all_dim", float, 0)
    gain = _yarn_gain(factor, 1)
    if mscale and mscale_all_dim:
        gain = _yarn_gain(factor, mscale) / _yarn_gain(factor, mscale_all_dim)
    gain = settings.get("attention_factor", Positive, gain) * settings.get("attn_factor", Positive, 1)
    return RopeShape(theta, frequency_scales=scales, gain=gain, scaled_context=int(trained_length * factor))


def _yarn_gain(factor: float, mscale: float) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _blend(factor: float, kept: float) -> float:
    """A frequency's scale, from `1 / factor` where `kept` is 0 to 1 where it is 1."""
    return 1 / factor + (1 - 1 / factor) * min(1.0, max(0.0, kept))


SCALINGS: dict[str, Callable[[ConfigFile, float, int, int], RopeShape]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
