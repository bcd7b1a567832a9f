"""A smaller model with the target's tokenizer, as a drafter. It runs in workers/drafters/draft_model.py."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

from msgspec import Struct

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.config_file import ConfigFile
from hocket.runtime.model.families.table import read_shape
from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices

# Models with one tokenizer may pad their vocabularies differently, by up to this many rows or this fraction of them.
_PADDING_ROWS = 128
_PADDING_FRACTION = 0.01


class DraftModelSpec(Struct, frozen=True, tag="draft_model"):
    shape: ModelShape

    method: ClassVar[str] = "draft_model"
    reads_next_token: ClassVar[bool] = False
    runs_whole_steps: ClassVar[bool] = True
    feature_layers: ClassVar[tuple[int, ...]] = ()
    block_size: ClassVar[None] = None

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        return self.shape.kind.held_weights(self.shape, shard)

    def kernels(self, all_to_all: bool) -> KernelChoices:
        return self.shape.kind.kernels(self.shape, all_to_all)


def read_draft_model(target: ModelShape, config: ConfigFile, tensor_names: Collection[str] | None) -> DraftModelSpec:
    shape = read_shape(config)
    if shape.has_encoder:
        raise ConfigError(f"{config.name} describes a model with an encoder, which cannot be a draft model.")
    if shape.recurrent_layers:
        raise ConfigError(
            f"{config.name} describes a model with recurrent layers, which cannot be a draft model. "
            'Try "method": "mtp" or "ngram".'
        )
    if abs(shape.vocab_size - target.vocab_size) > max(_PADDING_ROWS, _PADDING_FRACTION * target.vocab_size):
        raise ConfigError(
            f"The draft model has a vocabulary of {shape.vocab_size} tokens, and the model one of {target.vocab_size}. "
            "Use a draft model with the same tokenizer."
        )
    return DraftModelSpec(shape)


def check_tokenizers(target_folder: Path, draft_folder: Path) -> None:
    """Raises if both folders have a tokenizer, and their vocabularies differ. Added tokens may differ."""
    target_path = target_folder / "tokenizer.json"
    draft_path = draft_folder / "tokenizer.json"
    if target_path.exists() and draft_path.exists() and _vocabulary(target_path) != _vocabulary(draft_path):
        raise ConfigError(
            f"The vocabulary in {draft_path} differs from the model's. Use a draft model with the same tokenizer."
        )


def _vocabulary(path: Path) -> Any:
    return ConfigFile.read(path).get("model", dict[str, Any], {}).get("vocab")
