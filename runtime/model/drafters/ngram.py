"""The drafter that looks up a request's last tokens in its own text. It runs in workers/drafters/ngram.py."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices
from hocket.runtime.speculative_config import SpeculativeConfig

USUAL_LOOKUP_MIN = 2
USUAL_LOOKUP_MAX = 5


class NgramSpec(Struct, frozen=True, tag="ngram"):
    lookup_min: int  # A match has at least this many tokens.
    lookup_max: int  # Longer matches count as equally good.

    method: ClassVar[str] = "ngram"
    reads_next_token: ClassVar[bool] = False
    runs_whole_steps: ClassVar[bool] = False
    shape: ClassVar[None] = None
    feature_layers: ClassVar[tuple[int, ...]] = ()
    block_size: ClassVar[None] = None

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        return iter(())

    def kernels(self, all_to_all: bool) -> KernelChoices:
        return {"ngram_lookup": [KernelChoice("ngram_lookup", "searches the ids that are already on the device")]}


def read_ngram(config: SpeculativeConfig) -> NgramSpec:
    """A limit that the user has not given makes way for one that they have."""
    lookup_max = config.prompt_lookup_max or max(USUAL_LOOKUP_MAX, config.prompt_lookup_min or 0)
    lookup_min = config.prompt_lookup_min or min(USUAL_LOOKUP_MIN, lookup_max)
    return NgramSpec(lookup_min=lookup_min, lookup_max=lookup_max)
