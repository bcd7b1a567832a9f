"""An engine's speculative decoding, once --speculative-config and the checkpoints have been read."""

from msgspec import Struct
from msgspec.structs import replace

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.drafters.spec import DrafterSpec
from hocket.runtime.model.drafters.table import AnyDrafter
from hocket.runtime.model.files.pinning import PinnedWeights
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.shard import Shard
from hocket.runtime.model.sharding import shard_model


class Speculation(Struct, frozen=True):
    drafter: AnyDrafter
    max_drafts: int  # A step verifies at most this many drafts of a request.
    adaptive: bool = True  # Whether the number of drafts follows the load and the acceptance.
    forced_acceptance: float | None = None  # For benchmarks: the mean tokens a step that `max_drafts` drafts yield.
    weights: PinnedWeights | None = None  # The drafter's. None stands for random weights, or for none at all.
    automatic: bool = False  # Whether nobody asked for it, so that the plan may go without it.

    @property
    def spec(self) -> DrafterSpec:
        """The annotation makes mypy check every drafter against the protocol."""
        return self.drafter

    @property
    def draft_counts(self) -> list[int]:
        """The numbers of drafts that a step may have, in rising order. Each needs CUDA graphs of its own."""
        if not self.adaptive:
            return [self.max_drafts]
        return [count for count in (1, 3, 7) if count < self.max_drafts] + [self.max_drafts]

    def request_tokens(self, num_drafts: int) -> int:
        """The tokens of one request in a step with that many drafts, or in the drafter's pass if that has more."""
        return max(1 + num_drafts, self.spec.block_size or 0)

    @property
    def lookahead(self) -> int:
        """How many positions a request may write beyond the tokens that the controller counts on.

        The step in flight and the next one may each accept all their drafts, and then the drafter goes further.
        """
        return 2 * self.max_drafts + self.request_tokens(self.max_drafts)


def drafter_layout(spec: DrafterSpec, parallel: ParallelLayout) -> ParallelLayout:
    """The ranks of the last stage, which hold all of a drafter's layers."""
    assert spec.shape
    return replace(parallel, pp_size=1, by_expert=parallel.by_expert and spec.shape.experts is not None)


def drafter_shard(spec: DrafterSpec, parallel: ParallelLayout, rank: int) -> Shard:
    """A rank's slice of the spec's shape."""
    assert spec.shape
    try:
        shards = shard_model(spec.shape, drafter_layout(spec, parallel))
    except ConfigError as error:
        raise ConfigError(str(error).replace("the model's", "the drafter's")) from None
    return shards[rank % parallel.ranks_per_stage]


def check_layout(spec: DrafterSpec, target: ModelShape, parallel: ParallelLayout) -> None:
    """Raises if the drafter cannot be split among the ranks of a stage."""
    if not spec.shape:
        return
    if spec.shape.experts and parallel.dp_size > 1 and not target.experts:
        raise ConfigError("With --dp, a drafter may have experts only if the model has. Use --replicas in its place.")
    drafter_shard(spec, parallel, rank=0)
