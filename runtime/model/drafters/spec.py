"""What the planner, the scheduler and the runner need to know of a drafter, whatever its method."""

from collections.abc import Iterator
from typing import ClassVar, Protocol

from hocket.runtime.model.held_weight import HeldWeight
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices

# As one of `feature_layers`, this stands for the target's last hidden state, after its final norm.
AFTER_FINAL_NORM = -1


class DrafterSpec(Protocol):
    """A drafter as plain data. Each method has a frozen, tagged Struct for it, which `table.py` lists."""

    # Whether its cache entry for a position also depends on the token after that position, as in EAGLE.
    reads_next_token: ClassVar[bool]
    # Whether it runs all its layers on every step's tokens. Other drafters only compute keys and values for them.
    runs_whole_steps: ClassVar[bool]

    @property
    def method(self) -> str:
        """Its name in --speculative-config."""

    @property
    def shape(self) -> ModelShape | None:
        """Its own layers, which all have pages, and the vocabulary of its head. It is None if it has no weights."""

    @property
    def feature_layers(self) -> tuple[int, ...]:
        """The target's layers whose input it reads. The number of layers stands for the output of the last one."""

    @property
    def block_size(self) -> int | None:
        """The tokens of a request in its one pass, if it drafts a block. Other drafters take a pass for each draft."""

    def held_weights(self, target: ModelShape, target_shard: Shard, shard: Shard) -> Iterator[HeldWeight]:
        """What it adds to a rank of the last stage. `shard` is that rank's slice of the drafter's own shape."""

    def kernels(self, all_to_all: bool) -> KernelChoices:
        """The roles that it calls, apart from the matrix products and the all-reduce."""
