"""An engine's speculative decoding, once --speculative-config and the checkpoints have been read."""

from msgspec import Struct

from hocket.runtime.model.drafters.spec import DrafterSpec
from hocket.runtime.model.drafters.table import AnyDrafter
from hocket.runtime.model.files.pinning import PinnedWeights

MAX_DRAFTS = 15  # Decode attention takes up to 16 queries of a request.


class Speculation(Struct, frozen=True):
    drafter: AnyDrafter
    max_drafts: int  # A step verifies at most this many drafts of a request.
    adaptive: bool = True  # Whether the number of drafts follows the load and the acceptance.
    forced_acceptance: float | None = None  # For benchmarks: the mean tokens a step that `max_drafts` drafts yield.
    weights: PinnedWeights | None = None  # The drafter's. None stands for random weights, or for none at all.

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

    @property
    def lookahead(self) -> int:
        """How many positions a request may write beyond the tokens that the controller counts on.

        The step in flight and the next one may each accept all their drafts, and then the drafter goes further.
        """
        return 2 * self.max_drafts + max(self.max_drafts + 1, self.spec.block_size or 0)
