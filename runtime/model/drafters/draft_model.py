"""A smaller model with the target's tokenizer, as a drafter. It runs in workers/drafters/draft_model.py."""

from collections.abc import Iterator
from typing import ClassVar

from msgspec import Struct

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices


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
