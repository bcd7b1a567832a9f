"""Reads a checkpoint's config.json, together with any file that describes its quantization."""

from pathlib import Path

from hocket.runtime.model.config_file import ConfigFile

# Some tools describe the quantization in a file of their own, which implies the method.
QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def with_quantization_file(config: ConfigFile, folder: Path) -> ConfigFile:
    """The config, with a `quantization_config` from a separate file if it has none of its own."""
    if config.values.get("quantization_config"):
        return config
    for name, method in QUANTIZATION_FILES.items():
        if (folder / name).exists():
            section = {"quant_method": method} | ConfigFile.read(folder / name).values
            return ConfigFile(f"{config.name} with {name}", config.values | {"quantization_config": section})
    return config
