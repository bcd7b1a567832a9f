"""Reads a config's rotary settings, and turns each kind of scaling into a slowdown for every frequency."""

import logging
import math
from collections.abc import Callable
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile, Positive, Size, absent, require
from hocket.runtime.model.shape import RopeShape


def _blend(factor: float, kept: float) -> float:
    """From the scaled frequency at `kept` = 0 to the original one at 1."""
    return 1 / factor + (1 - 1 / factor) * min(1.0, max(0.0, kept))


def _default(settings: ConfigFile, theta: float, size: int, positions: int) -> RopeShape:
    return RopeShape(theta, (1.0,) * (size // 2))


def _linear(settings: ConfigFile, theta: float, size: int, positions: int) -> RopeShape:
    factor = settings.get("factor", Positive)
    trained = settings.get("original_max_position_embeddings", Size, positions)
    return RopeShape(theta, (1 / factor,) * (size // 2), max_distance=int(trained * factor))


def _llama3(settings: ConfigFile, theta: float, size: int, positions: int) -> RopeShape:
    factor, low, high = (settings.get(key, Positive) for key in ("factor", "low_freq_factor", "high_freq_factor"))
    trained = settings.get("original_max_position_embeddings", Size, positions)
    turns = [trained * theta ** (-i / size) / math.tau for i in range(0, size, 2)]
    return RopeShape(theta, tuple(_blend(factor, (count - low) / max(high - low, 1e-9)) for count in turns))


def _yarn(settings: ConfigFile, theta: float, size: int, positions: int) -> RopeShape:
    trained = settings.get("original_max_position_embeddings", Size, positions)
    factor = settings.get("factor", Positive, positions / trained)
    require(settings, extrapolation_factor=1, apply_yarn_scaling=True)

    def pair_that_turns(times: float) -> float:
        return size / 2 * math.log(trained / (times * math.tau), theta)

    fast = pair_that_turns(settings.get("beta_fast", Positive, 32))
    slow = pair_that_turns(settings.get("beta_slow", Positive, 1))
    if settings.get("truncate", bool, True):
        fast, slow = math.floor(fast), math.ceil(slow)
    fast, slow = max(fast, 0), min(slow, size - 1)
    slowdowns = tuple(_blend(factor, 1 - (i - fast) / (slow - fast or 1e-3)) for i in range(size // 2))
    above, below = settings.get("mscale", float, 0), settings.get("mscale_all_dim", float, 0)
    gain = _yarn_gain(factor, above) / _yarn_gain(factor, below) if above and below else _yarn_gain(factor, 1)
    gain = settings.get("attention_factor", Positive, gain) * settings.get("attn_factor", Positive, 1)
    return RopeShape(theta, slowdowns, gain, int(trained * factor))


SCALINGS: dict[str, Callable[[ConfigFile, float, int, int], RopeShape]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}


def _settings(config: ConfigFile) -> tuple[str, ConfigFile]:
    # Newer files nest everything under rope_parameters; a rope_scaling that a user then adds by hand wins.
    nested, scaling = (config.get(key, dict[str, Any], {}) for key in ("rope_parameters", "rope_scaling"))
    if any(isinstance(value, dict) for value in (nested | scaling).values()):
        raise ConfigError(f"rope_parameters in {config.name} differ by kind of layer, which this family cannot do.")
    settings = ConfigFile(config.name, config.values | nested | scaling)
    if trained := config.get("original_max_position_embeddings", Size, None):  # transformers prefers this outer one.
        settings.values["original_max_position_embeddings"] = trained
    absent(settings, "llama_4_scaling", "llama_4_scaling_beta")
    kind = ConfigFile(config.name, scaling or nested).get("rope_type|type", str, "default")
    if kind not in SCALINGS:
        raise ConfigError(f"RoPE scaling {kind!r} in {config.name} is not supported. These are: {', '.join(SCALINGS)}.")
    return kind, settings


def _yarn_gain(factor: float, strength: float) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def softmax_gain(config: ConfigFile) -> float:
    """What latent attention multiplies its scores by, in a stretched context."""
    kind, settings = _settings(config)
    strength = 0 if kind == "default" else settings.get("mscale_all_dim", float, 0)
    return _yarn_gain(settings.get("factor", Positive), strength) ** 2 if strength else 1.0


def read_rope(
    config: ConfigFile, head_dim: int, positions: int, usual_theta: float, usual_share: float | None = None
) -> RopeShape:
    kind, settings = _settings(config)
    share = settings.get("partial_rotary_factor", Positive, usual_share or 1)
    size = int(head_dim * share)
    if (usual_share is None and share != 1) or size % 2 or not 0 < size <= head_dim:
        raise ConfigError(f"partial_rotary_factor {share:g} in {config.name} is not supported for this model.")
    if (theta := settings.get("rope_theta", Positive, None)) is None:
        logging.getLogger("hocket").warning("%s has no rope_theta; using its family's, %g.", config.name, usual_theta)
    if theta is not None and theta <= 1:
        raise ConfigError(f"rope_theta in {config.name} must be above 1, not {theta}.")
    return SCALINGS[kind](settings, theta or usual_theta, size, positions)
