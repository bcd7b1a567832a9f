"""Opens a checkpoint: reads its settings, refuses what cannot run, and only then fetches and pins its weights."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.cache_layout import context_length
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.opening import RequestedDrafter, Target, automatic_speculation
from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.families.table import read_shape, text_config
from hocket.runtime.model.files.location import Location, locate
from hocket.runtime.model.files.model_config import QUANTIZATION_FILES, with_quantization_file
from hocket.runtime.model.files.pinning import PinnedWeights, pin_weights
from hocket.runtime.model.files.tied_head import check_one_embedding, has_own_head
from hocket.runtime.model.files.weight_files import INDEX, fetch_weights, indexed_files, stored_tensors
from hocket.runtime.model.generation_config import GENERATION_CONFIG, eos_token_ids, with_start_token
from hocket.runtime.model.kinds.pooling import PoolingKind
from hocket.runtime.model.overrides import chosen_chat_template, chosen_sampling_defaults, with_hf_overrides
from hocket.runtime.model.pooling import POOLING_FILES, read_pooling, refuse_embedding_decoder
from hocket.runtime.model.quantization.at_load import quantize_at_load
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.tensor_names import other_parts
from hocket.runtime.options import EngineOptions

log = logging.getLogger("hocket")

_CONFIG_FILES = ["config.json", GENERATION_CONFIG, INDEX, *QUANTIZATION_FILES, *POOLING_FILES]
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
_DECODER_ONLY_OPTIONS = ("quantization", "kv_cache_dtype", "key_cache_dtype", "value_cache_dtype", "host_cache_gib")
_DRAFT_LAYERS = "draft layers"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tokenizer_folder: Path
    shape: ModelShape
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    left_out: tuple[str, ...] = ()  # What it holds beside the text model, such as a vision tower.
    weights: PinnedWeights | None = None  # None with --load-format dummy.
    speculation: Speculation | None = None
    chat_template: str | None = None  # None stands for the tokenizer's own.


def open_checkpoint(options: EngineOptions, for_plan: bool = False) -> Checkpoint:
    """Reads the config first, so that no weights are downloaded for a model that cannot run.

    With `for_plan` none are downloaded at all.
    """
    chat_template = chosen_chat_template(options)
    small_files = _CONFIG_FILES if options.skip_tokenizer_init else _CONFIG_FILES + _TOKENIZER_FILES
    location = locate(options.model, small_files, options.revision, options.download_dir)
    folder = Path(location.folder)
    tokenizer_folder = _other_tokenizer_folder(options) or folder
    config = with_hf_overrides(ConfigFile.read(folder / "config.json"), options)
    full_config = with_quantization_file(config, folder)
    shape = read_shape(full_config)
    if isinstance(shape.kind, PoolingKind):
        if location.partial:
            location.fetch(POOLING_FILES)  # The vectors depend on these files, so this raises and names any it lacks.
        shape = replace(shape, kind=read_pooling(shape.kind, config, folder))
        generation = ConfigFile(config.name, {})
    else:
        refuse_embedding_decoder(folder, indexed_files(folder))
        generation = _generation_config(location, config)
    _check_options(shape, options)
    shape = with_start_token(shape, generation)
    shape = quantize_at_load(shape, options)
    context_length(shape, options)  # This raises if the cache's options do not suit the model.
    eos_ids = eos_token_ids(config, text_config(config), generation)
    defaults = chosen_sampling_defaults(generation, options)
    requested = None
    if options.speculative_config and options.speculative_config.method != "none":
        requested = RequestedDrafter(options, options.speculative_config, Target(shape, full_config, folder))

    is_dummy = options.load_format == "dummy"
    weights = None if is_dummy or for_plan else pin_weights(location, fetch_weights(location))
    tensors = stored_tensors(folder)
    check_one_embedding(tensors)
    if shape.tied_head and has_own_head(shape, tensors):
        shape = replace(shape, tied_head=False)

    left_out = list(other_parts(tensors, shape))
    has_draft_layers = _DRAFT_LAYERS in left_out
    is_settled = options.speculative_config is not None  # Whether nothing remains to be said of the draft layers.
    speculation = None
    if requested:
        speculation = requested.with_weights(shape, tensors, weights)
    elif has_draft_layers and not (is_settled or is_dummy or shape.has_encoder):
        try:
            speculation = automatic_speculation(Target(shape, full_config, folder), tensors, weights)
            is_settled = speculation is not None
        except ConfigError as error:
            warn_of_unused_drafter(str(error))
            is_settled = True
    if has_draft_layers and is_settled:
        left_out.remove(_DRAFT_LAYERS)
    return Checkpoint(
        folder=folder,
        tokenizer_folder=tokenizer_folder,
        shape=shape,
        eos_token_ids=eos_ids,
        sampling_defaults=defaults,
        left_out=tuple(left_out) if weights else (),
        weights=weights,
        speculation=speculation,
        chat_template=chat_template,
    )


def warn_of_unused_drafter(reason: str) -> None:
    log.warning("The model runs without the checkpoint's draft layers. %s", reason)


def open_decoder(options: EngineOptions, command: str) -> Checkpoint:
    """Opens a checkpoint for a command that takes only decoder-only models."""
    checkpoint = open_checkpoint(options)
    if checkpoint.shape.has_encoder:
        raise ConfigError(f"{options.model} has an encoder, and `hocket {command}` takes only models without one.")
    return checkpoint


def _other_tokenizer_folder(options: EngineOptions) -> Path | None:
    """Returns None if the tokenizer is the one beside the weights."""
    name = options.tokenizer or options.model
    if options.skip_tokenizer_init or (name == options.model and not options.tokenizer_revision):
        return None
    # transformers may need config.json to choose the tokenizer's class.
    location = locate(name, ["config.json", *_TOKENIZER_FILES], options.tokenizer_revision, options.download_dir)
    return Path(location.folder)


def _check_options(shape: ModelShape, options: EngineOptions) -> None:
    if shape.has_encoder:
        for name in _DECODER_ONLY_OPTIONS:
            default = getattr(EngineOptions, name)
            if getattr(options, name) not in (default, "auto"):
                flag = "--" + name.replace("_", "-")
                raise ConfigError(f"{options.model} has an encoder, and cannot take {flag}. Drop it.")
    if (options.max_model_len or 0) > shape.max_positions:
        raise ConfigError(f"max_model_len is {options.max_model_len}, and the model's limit is {shape.max_positions}.")
    if options.dtype == "float16" and shape.overflows_float16:
        raise ConfigError(f"The activations of {options.model} overflow in float16. Use --dtype bfloat16 or float32.")


def _generation_config(location: Location, config: ConfigFile) -> ConfigFile:
    """Older checkpoints have no generation_config.json, and keep its settings in config.json."""
    path = Path(location.folder, GENERATION_CONFIG)
    if path.exists():
        return ConfigFile.read(path)
    if location.partial:
        log.warning("The hub is out of reach, and its cache has no %s of %s.", GENERATION_CONFIG, location.model)
    return config
