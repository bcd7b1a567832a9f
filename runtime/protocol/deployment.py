"""What a launcher hands to each process of a replica."""

from typing import Literal

from msgspec import Struct

from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.model.files.pinning import PinnedWeights
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.options import EngineOptions

Job = Literal["serve", "bench comm", "bench frontend"]


class Deployment(Struct, frozen=True):
    """What every process of a replica is started with."""

    options: EngineOptions
    shape: ModelShape
    weights: PinnedWeights | None  # None stands for random weights.
    key: bytes  # Both ends of every connection prove that they know it.
    speculation: Speculation | None = None
    job: Job = "serve"
    replica: int = 0
    # Whether requests come through the controller's gRPC service, which takes any number of front ends. If not, the
    # one that started the replica sends them on its own channel, which is faster and keeps gRPC out of its process.
    uses_grpc: bool = False
