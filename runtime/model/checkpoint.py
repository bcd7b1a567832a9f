"""Finds a checkpoint's files, in a folder or on the Hugging Face hub, and reads its generation defaults."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from hocket.runtime.errors import ConfigError, RequestError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape, text_config
from hocket.runtime.model.pooling import POOLING_FILES, read_pooling
from hocket.runtime.model.quantization_rules import HEAD, PROJECTIONS, Rules, resolve
from hocket.runtime.model.schemes import AT_LOAD
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import other_parts
from hocket.runtime.options import EngineOptions
from hocket.runtime.sampling_params import SamplingParams

INDEX, WEIGHTS = "model.safetensors.index.json", "model.safetensors"
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIG_FILES = ["config.json", "generation_config.json", INDEX, *_QUANTIZATION_FILES, *POOLING_FILES]
_TOKENIZER_FILES = ["*token*.json", "vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "chat_template.*"]
_DECODERS_OPTIONS = "quantization", "kv_cache_dtype", "key_cache_dtype", "value_cache_dtype", "host_cache_gib"
_DEFAULTS = {"temperature": float, "top_k": int, "top_p": float, "min_p": float, "repetition_penalty": float}


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    shape: ModelShape
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    left_out: tuple[str, ...] = ()  # what it holds beside the text model


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    """Reads the config first, so that no weights are downloaded for a model that cannot run."""
    folder = _fetch(options.model, _CONFIG_FILES + ([] if options.skip_tokenizer_init else _TOKENIZER_FILES))
    config, generation = ConfigFile.read(folder / "config.json"), ConfigFile.optional(folder / "generation_config.json")
    shape = read_shape(_with_quantization_file(config, folder))
    for name in _DECODERS_OPTIONS if shape.has_encoder else ():
        if getattr(options, name) not in (getattr(EngineOptions, name), "auto"):
            raise ConfigError(f"{options.model} has an encoder, and cannot take --{name.replace('_', '-')}. Drop it.")
    if shape.pooler:
        shape = replace(shape, pooler=read_pooling(shape.pooler, config, folder))
    shape = quantize_at_load(shape, options)
    if (options.max_model_len or 0) > shape.max_positions:
        raise ConfigError(f"max_model_len is {options.max_model_len}, and the model's limit is {shape.max_positions}.")
    context_length(shape, options)
    eos: set[int] = set()
    for file in (config, text_config(config), generation):
        ids = file.get("eos_token_id", int | list[int], [])
        eos.update([ids] if isinstance(ids, int) else ids)
    defaults = {key: value for key, kind in _DEFAULTS.items() if (value := generation.get(key, kind, None)) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"{generation.name}: {error}") from None
    files = [] if options.load_format == "dummy" else fetch_weights(options.model, folder)
    return Checkpoint(folder, shape, frozenset(eos), defaults, other_parts(_tensor_names(files), shape))


def open_decoder(options: EngineOptions, command: str) -> Checkpoint:
    if (checkpoint := open_checkpoint(options)).shape.has_encoder:
        raise ConfigError(f"{options.model} has an encoder, and `hocket {command}` takes only models without one.")
    return checkpoint


def _tensor_names(files: list[Path]) -> Iterator[str]:
    for path in files:
        with contextlib.suppress(SafetensorError, OSError):  # The workers name a damaged file.
            yield from safe_open(path, "numpy").keys()


def quantize_at_load(shape: ModelShape, options: EngineOptions) -> ModelShape:
    """Applies --quantization. Naming the kind that a checkpoint already has changes nothing."""
    if not options.quantization:
        return shape
    wanted, stored = AT_LOAD[options.quantization], shape.quantization
    if not stored:
        rules = [(PROJECTIONS, wanted), (HEAD, wanted if options.quantize_head else None)]
        return replace(shape, quantization=resolve(Rules("Quantized at load", rules), shape))
    schemes = filter(None, (stored.usual, *(scheme for scheme, _ in stored.unusual)))
    if options.quantize_head or not any(s.code == wanted.code and s.scale != "e8m0" for s in schemes):
        flags = f"--quantization {options.quantization}" + " --quantize-head" * options.quantize_head
        raise ConfigError(f"{options.model} is already quantized ({stored.name}). Drop {flags}.")
    return shape


def _with_quantization_file(config: ConfigFile, folder: Path) -> ConfigFile:
    """Some tools describe the quantization in a file of their own, and not in config.json."""
    for name, method in _QUANTIZATION_FILES.items():
        if (folder / name).exists() and not config.values.get("quantization_config"):
            section = {"quant_method": method} | ConfigFile.read(folder / name).values
            return ConfigFile(f"{config.name} with {name}", config.values | {"quantization_config": section})
    return config


def fetch_weights(model: str, folder: Path) -> list[Path]:
    """The weight files, all present. A node that lacks `folder` looks for `model` on its own."""
    folder = folder if folder.is_dir() else _fetch(model, _CONFIG_FILES)
    names = [WEIGHTS]
    if (folder / INDEX).exists() and not (folder / WEIGHTS).exists():
        names = sorted(set(ConfigFile.read(folder / INDEX).get("weight_map", dict[str, str]).values()))
    if not all((folder / name).is_file() for name in names):
        folder = _fetch(model, names)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"The weights file {name} is missing from {folder}. Only safetensors are read.")
    return [folder / name for name in names]


def _fetch(model: str, patterns: list[str]) -> Path:
    path = Path(model).expanduser()
    if model and path.is_dir():
        return path.absolute()
    if not model or path.exists() or model.startswith(("/", ".", "~")):
        raise ConfigError(f"{model!r} is not a folder. Name the folder that holds config.json, or a model on the hub.")
    from huggingface_hub import snapshot_download  # slow to import, and a folder does not need it

    try:
        return Path(snapshot_download(model, allow_patterns=patterns))
    except Exception as error:  # the hub client's errors share no base
        reason = " ".join(str(error).split())
        raise ConfigError(f"{model!r} is not a folder, and the hub did not provide it: {reason}") from None
