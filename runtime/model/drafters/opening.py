"""Turns --speculative-config into a `Speculation`. A drafter that does not fit is refused before any download."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.drafters.dflash import DFlashSpec
from hocket.runtime.model.drafters.draft_model import DraftModelSpec, check_tokenizers
from hocket.runtime.model.drafters.eagle3 import is_eagle3
from hocket.runtime.model.drafters.layers import speculators_method
from hocket.runtime.model.drafters.ngram import NgramSpec, read_ngram
from hocket.runtime.model.drafters.speculation import Speculation, check_layout
from hocket.runtime.model.drafters.table import READERS, AnyDrafter
from hocket.runtime.model.drafters.vocabulary import names_without_copies
from hocket.runtime.model.files.location import Location, locate
from hocket.runtime.model.files.model_config import QUANTIZATION_FILES, with_quantization_file
from hocket.runtime.model.files.pinning import PinnedWeights, pin_weights
from hocket.runtime.model.files.tied_head import Tensors, has_own_head
from hocket.runtime.model.files.weight_files import INDEX, fetch_weights, stored_tensors
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.options import EngineOptions
from hocket.runtime.speculative_config import MAX_DRAFTS, SpeculativeConfig

USUAL_DRAFTS = 3  # For a drafter that takes a pass for each draft.
USUAL_NGRAM_DRAFTS = 7  # These cost nothing to make.
_SMALL_FILES = ["config.json", INDEX, *QUANTIZATION_FILES, "tokenizer.json"]


class Target(NamedTuple):
    """The model to draft for."""

    shape: ModelShape
    config: ConfigFile
    folder: Path


class RequestedDrafter:
    """The drafter that --speculative-config names. Making one reads only its config, and checks that it fits."""

    def __init__(self, options: EngineOptions, config: SpeculativeConfig, target: Target) -> None:
        if target.shape.has_encoder:
            raise ConfigError(f"{options.model} has an encoder, and cannot take --speculative-config. Drop it.")
        self._options = options
        self._config = config
        self._method = config.method or "mtp"
        self._drafter_config = target.config
        self._location: Location | None = None  # Only a drafter with a checkpoint of its own has one.
        is_target = config.method == "mtp" and config.model == options.model
        if config.model and not is_target:
            self._location = locate(config.model, _SMALL_FILES, download_dir=options.download_dir)
            folder = Path(self._location.folder)
            self._drafter_config = with_quantization_file(ConfigFile.read(folder / "config.json"), folder)
            self._method = _choose_method(config.method, self._drafter_config)
        names = None
        if self._method == "mtp" and not self._location and options.load_format != "dummy":
            names = stored_tensors(target.folder) or None  # Not every config announces its MTP layers.
        speculation = _speculation(self._read(target.shape, names), config, target.shape)
        check_layout(speculation.spec, target.shape, options.parallel)
        if self._location and self._method == "draft_model":
            check_tokenizers(target.folder, Path(self._location.folder))

    def with_weights(self, target: ModelShape, target_tensors: Tensors, weights: PinnedWeights | None) -> Speculation:
        """Fetches and pins the drafter's weights, if the target has `weights`, and reads it again with its tensors."""
        tensors = target_tensors
        names: Collection[str] = tensors
        if self._location:
            if weights:
                weights = pin_weights(self._location, fetch_weights(self._location))
            tensors = stored_tensors(Path(self._location.folder))
            names = names_without_copies(tensors, target_tensors)
        are_known = bool(tensors) and self._options.load_format != "dummy"
        drafter = self._read(target, names if are_known else None)
        if isinstance(drafter, DraftModelSpec) and drafter.shape.tied_head and has_own_head(drafter.shape, tensors):
            drafter = DraftModelSpec(replace(drafter.shape, tied_head=False))
        return replace(_speculation(drafter, self._config, target), weights=weights if drafter.shape else None)

    def _read(self, target: ModelShape, tensor_names: Collection[str] | None) -> AnyDrafter:
        if self._method == "ngram":
            return read_ngram(self._config)
        drafter = READERS[self._method](target, self._drafter_config, tensor_names)
        if not drafter:
            raise ConfigError(
                f"{self._config.model or self._options.model} has no MTP layers. In --speculative-config, name a "
                'drafter as model, or use "method": "ngram".'
            )
        return drafter


def automatic_speculation(target: Target, tensors: Tensors, weights: PinnedWeights | None) -> Speculation | None:
    """The checkpoint's own MTP layers, if its files hold any. Raises if they cannot be read."""
    drafter = READERS["mtp"](target.shape, target.config, tensors)
    if not drafter:
        return None
    return replace(_speculation(drafter, SpeculativeConfig(), target.shape), weights=weights, automatic=True)


def _choose_method(wanted: str | None, config: ConfigFile) -> str:
    """The method of a drafter that has a checkpoint of its own."""
    described = _described_method(config)
    if described and described not in READERS:
        raise ConfigError(f"{config.name} describes a drafter for the method {described!r}, which is not supported.")
    both_draft_blocks = {wanted, described} <= {"dflash", "dspark"}  # One reader takes both.
    if wanted and described and wanted != described and not both_draft_blocks:
        raise ConfigError(f"{config.name} describes a drafter for the method {described}, not {wanted}. Drop method.")
    return wanted or described or "draft_model"


def _described_method(config: ConfigFile) -> str | None:
    """The method that a drafter's config shows, or None if it looks like that of an ordinary model."""
    if named := speculators_method(config):
        return named
    architectures = " ".join(config.get("architectures", list[str], [])).lower()
    if "dspark" in architectures or "markov_rank" in config.values:
        return "dspark"
    if "dflash" in architectures or config.values.keys() & {"dflash_config", "target_layer_ids"}:
        return "dflash"
    return "eagle3" if is_eagle3(config) else None


def _speculation(drafter: AnyDrafter, config: SpeculativeConfig, target: ModelShape) -> Speculation:
    max_drafts = _max_drafts(drafter, config.num_speculative_tokens)
    forced = config.synthetic_acceptance_length
    if forced and forced > max_drafts + 1:
        raise ConfigError(
            f"synthetic_acceptance_length is {forced:g}, and a step with {max_drafts} drafts yields at most "
            f"{max_drafts + 1} tokens. Raise num_speculative_tokens."
        )
    return Speculation(
        drafter=_within_window(drafter, target),
        max_drafts=max_drafts,
        adaptive=config.adaptive,
        forced_acceptance=forced,
    )


def _max_drafts(drafter: AnyDrafter, wanted: int | None) -> int:
    if isinstance(drafter, NgramSpec):
        return wanted or USUAL_NGRAM_DRAFTS
    if not isinstance(drafter, DFlashSpec):
        return wanted or USUAL_DRAFTS
    if wanted and wanted > drafter.max_drafts:
        raise ConfigError(
            f"num_speculative_tokens is {wanted}, and a block of this drafter yields {drafter.max_drafts}. Lower it."
        )
    return wanted or min(drafter.max_drafts, MAX_DRAFTS)


def _within_window(drafter: AnyDrafter, target: ModelShape) -> AnyDrafter:
    """A drafter uses the target's first page table, which has a window if all of the target's layers have one."""
    window = min(pages.window or 0 for pages in target.paged_layers().values())
    if not window or not drafter.shape:
        return drafter
    layers = []
    for layer in drafter.shape.layer_specs:
        attention = layer.attention
        if not isinstance(attention, GQASpec):
            raise ConfigError(f"The model keeps only the last {window} tokens, and this drafter attends to all.")
        narrowed = replace(attention, window=min(attention.window or window, window))
        layers.append(replace(layer, attention=narrowed))
    return replace(drafter, shape=replace(drafter.shape, layer_specs=tuple(layers)))
