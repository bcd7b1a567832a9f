"""Opens a checkpoint: reads its settings, refuses what cannot run, and only then fetches and pins its weights."""

import contextlib
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape, text_config
from hocket.runtime.model.files.headers import StoredTensor, read_header
from hocket.runtime.model.files.location import Location, locate
from hocket.runtime.model.files.pinning import PinnedWeights, pin_weights
from hocket.runtime.model.files.tied_head import Tensors, check_one_embedding, has_own_head
from hocket.runtime.model.generation_config import eos_token_ids, sampling_defaults, with_start_token
from hocket.runtime.model.pooling import POOLING_FILES, read_pooling, refuse_embedding_decoder
from hocket.runtime.model.quantization.rules import HEAD, PROJECTIONS, Rules, resolve
from hocket.runtime.model.quantization.schemes import AT_LOAD
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import other_parts, own_name
from hocket.runtime.options import EngineOptions

log = logging.getLogger("hocket")

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
GENERATION_CONFIG = "generation_config.json"
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_CONFIG_FILES = ["config.json", GENERATION_CONFIG, INDEX, *_QUANTIZATION_FILES, *POOLING_FILES]
_TOKENIZER_FILES = [
    "*token*.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "tiktoken.model",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
]
_DECODERS_OPTIONS = "quantization", "kv_cache_dtype", "key_cache_dtype", "value_cache_dtype", "host_cache_gib"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    shape: ModelShape
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    left_out: tuple[str, ...] = ()  # what it holds beside the text model
    weights: PinnedWeights | None = None  # None with --load-format dummy


def open_checkpoint(options: EngineOptions) -> Checkpoint:
    """Reads the config first, so that no weights are downloaded for a model that cannot run."""
    location = locate(options.model, _CONFIG_FILES + ([] if options.skip_tokenizer_init else _TOKENIZER_FILES))
    folder = Path(location.folder)
    config = ConfigFile.read(folder / "config.json")
    shape = read_shape(_with_quantization_file(config, folder))
    if shape.pooler:
        if location.partial:
            location.fetch(POOLING_FILES)  # Without them the vectors would be others, so this names what is missing.
        shape = replace(shape, pooler=read_pooling(shape.pooler, config, folder))
        generation = ConfigFile(config.name, {})
    else:
        refuse_embedding_decoder(folder, _indexed_files(folder))
        generation = _generation_config(location, config)
    _check_options(shape, options)
    shape = quantize_at_load(with_start_token(shape, generation), options)
    context_length(shape, options)
    eos = eos_token_ids(config, text_config(config), generation)
    defaults = sampling_defaults(generation)

    weights = None if options.load_format == "dummy" else pin_weights(location, _fetch_weights(location))
    tensors = _stored_tensors(folder)
    check_one_embedding(tensors)
    if shape.tied_head and has_own_head(shape, tensors):
        shape = replace(shape, tied_head=False)
    return Checkpoint(
        folder=folder,
        shape=shape,
        eos_token_ids=eos,
        sampling_defaults=defaults,
        left_out=other_parts(tensors, shape) if weights else (),
        weights=weights,
    )


def open_decoder(options: EngineOptions, command: str) -> Checkpoint:
    if (checkpoint := open_checkpoint(options)).shape.has_encoder:
        raise ConfigError(f"{options.model} has an encoder, and `hocket {command}` takes only models without one.")
    return checkpoint


def _check_options(shape: ModelShape, options: EngineOptions) -> None:
    for name in _DECODERS_OPTIONS if shape.has_encoder else ():
        if getattr(options, name) not in (getattr(EngineOptions, name), "auto"):
            raise ConfigError(f"{options.model} has an encoder, and cannot take --{name.replace('_', '-')}. Drop it.")
    if (options.max_model_len or 0) > shape.max_positions:
        raise ConfigError(f"max_model_len is {options.max_model_len}, and the model's limit is {shape.max_positions}.")
    if options.dtype == "float16" and shape.overflows_float16:
        raise ConfigError(f"The activations of {options.model} overflow in float16. Use --dtype bfloat16 or float32.")


def _generation_config(location: Location, config: ConfigFile) -> ConfigFile:
    """Older checkpoints have no such file, and keep its settings in config.json."""
    path = Path(location.folder, GENERATION_CONFIG)
    if path.exists():
        return ConfigFile.read(path)
    if location.partial:
        log.warning("The hub is out of reach, and its cache has no %s of %s.", GENERATION_CONFIG, location.model)
    return config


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


def _indexed_files(folder: Path) -> dict[str, str]:
    """The file of each tensor, if the weights are in several."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return {}
    files: dict[str, str] = ConfigFile.read(folder / INDEX).get("weight_map", dict[str, str])
    return files


def _weight_files(folder: Path) -> list[str]:
    return sorted(set(_indexed_files(folder).values())) or [WEIGHTS]


def _fetch_weights(location: Location) -> list[str]:
    """The names of the weights files, all of which are then present."""
    folder = Path(location.folder)
    names = _weight_files(folder)
    if not all((folder / name).is_file() for name in names):
        location.fetch(names)
    for name in names:
        if not (folder / name).is_file():
            raise ConfigError(f"The weights file {name} is missing from {folder}. Only safetensors are read.")
    return names


def _stored_tensors(folder: Path) -> Tensors:
    """As far as they are known without a download. A plan needs no weights, so damaged ones do not stop it."""
    tensors: dict[str, StoredTensor | None] = dict.fromkeys(_indexed_files(folder))
    for name in _weight_files(folder):
        with contextlib.suppress(ConfigError):
            tensors |= read_header(folder / name)
    return {own_name(name): tensor for name, tensor in tensors.items()}
