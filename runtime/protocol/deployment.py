"""What a launcher hands to each process of a replica."""

from typing import Literal

from msgspec import Struct

from hocket.runtime.model.files.pinning import PinnedWeights
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions

Job = Literal["serve", "bench comm", "bench frontend"]


class Deployment(Struct, frozen=True):
    """What every process of a replica is started with."""

    options: EngineOptions
    shape: ModelShape
    weights: PinnedWeights | None  # None stands for random weights.
    key: bytes  # Both ends of every Channel prove that they know it.
    job: Job = "serve"
    replica: int = 0
