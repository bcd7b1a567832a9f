"""Applies the options that replace parts of a checkpoint's settings: its config, sampling defaults and template."""

import os
from pathlib import Path
from typing import Any

from hocket.runtime.errors import ConfigError
from hocket.runtime.json_options import json_object
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.generation_config import DEFAULT_KEYS, GENERATION_CONFIG, sampling_defaults
from hocket.runtime.options import EngineOptions


def with_hf_overrides(config: ConfigFile, options: EngineOptions) -> ConfigFile:
    """A key replaces that of config.json. As in vLLM, the keys under `text_config` are merged at every depth."""
    if not options.hf_overrides:
        return config
    name = f"{config.name} with --hf-overrides"
    overrides = ConfigFile(name, json_object("hf_overrides", options.hf_overrides))
    outer = {key: value for key, value in overrides.values.items() if key != "text_config"}
    inner = overrides.get("text_config", dict[str, Any], {})
    values = dict(config.values)
    text_values = dict(config.get("text_config", dict[str, Any], {}))
    if "rope_parameters" in outer | inner:  # The file's rope_scaling would take precedence over them.
        values.pop("rope_scaling", None)
        text_values.pop("rope_scaling", None)
    values |= outer
    if not text_values:
        return ConfigFile(name, values | inner)
    # The text model's own keys take precedence over the outer ones, so an outer override must reach them too.
    text_values |= {key: value for key, value in outer.items() if key in text_values}
    return ConfigFile(name, values | {"text_config": _merged(text_values, inner)})


def _merged(values: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(values)
    for key, change in changes.items():
        are_objects = isinstance(change, dict) and isinstance(values.get(key), dict)
        merged[key] = _merged(values[key], change) if are_objects else change
    return merged


def chosen_sampling_defaults(generation: ConfigFile, options: EngineOptions) -> dict[str, Any]:
    """`generation` is the checkpoint's own file, which --generation-config may replace."""
    if options.generation_config == "vllm":
        generation = ConfigFile("--generation-config vllm", {})
    elif options.generation_config != "auto":
        generation = ConfigFile.read(Path(options.generation_config).expanduser() / GENERATION_CONFIG)
    if not options.override_generation_config:
        return sampling_defaults(generation)

    overrides = json_object("override_generation_config", options.override_generation_config)
    if unknown := overrides.keys() - DEFAULT_KEYS:
        raise ConfigError(
            f"--override-generation-config cannot set {', '.join(sorted(unknown))}. "
            f"It takes {', '.join(sorted(DEFAULT_KEYS))}."
        )
    values = dict(generation.values)
    if "temperature" in overrides:  # The file's `do_sample: false` would set it to 0.
        values.pop("do_sample", None)
    return sampling_defaults(ConfigFile(f"{generation.name} with --override-generation-config", values | overrides))


def chosen_chat_template(options: EngineOptions) -> str | None:
    """The text of --chat-template, which names a file or is the template itself."""
    given = options.chat_template
    if given is None:
        return None
    path = os.path.expanduser(given)
    if not os.path.exists(path) and ("{{" in given or "{%" in given):
        return given
    try:
        template = Path(path).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template is neither a Jinja template nor a file in UTF-8: {error}.") from None
    if not template.strip():
        raise ConfigError(f"{given} is empty. Put a template in it, or drop --chat-template.")
    return template
