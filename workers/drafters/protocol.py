"""What the runner asks of a drafter. Drafters live on the ranks of the last pipeline stage.

Both methods of `Drafter` are captured in CUDA graphs. So they must not wait for the device, and the kernels that they
launch may depend only on the sizes of their arguments.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from hocket.kernels.sampling import SamplingStates
from hocket.runtime.model.shard import Shard
from hocket.workers.kernel_table import Kernels
from hocket.workers.loading.weights import Weights
from hocket.workers.models.decoder import Decoder
from hocket.workers.step import ForwardContext


class DraftBatch(Protocol):
    """The requests to draft for, which have all just sampled. A request's newest token is at `sampling.lengths`."""

    slots: Tensor  # [requests], with -1 for padding
    sampling: SamplingStates
    kernels: Kernels  # The drafter's kernels for as many tokens as there are requests.

    def context(self, offset: int, causal: bool = True) -> ForwardContext:
        """Prepares a pass over one token of each request, `offset` positions after its newest token.

        A drafter with a `block_size` gets that many consecutive tokens, which without `causal` all see each other.
        The pass must begin with an ordinary launch, such as the embedding, since a kernel has just written the
        positions. The context is valid until the next call.
        """

    def sample(self, logits: Tensor, index: int) -> Tensor:
        """Samples each request's draft number `index`, with the noise and the penalties that the target will use.

        `logits` are [requests, the target's vocabulary]. The drafts must be sampled in order, from 0 on. They are
        written into `sampling.ids`, and returned as [requests] int32.
        """


class Drafter(Protocol):
    state_size: int  # The width of what `observe` returns, or 0 if it returns nothing.

    def observe(self, step: ForwardContext, features: Tensor, /) -> Tensor | None:
        """Brings the drafter's cache up to date with a step's tokens, after the target has run and sampled.

        `step` has the drafter's own caches and kernels. `features` are the hidden states of the spec's
        `feature_layers` side by side, [tokens, layers * hidden_size]. It may return a state for each token.
        """

    def propose(self, batch: DraftBatch, states: Tensor, num_drafts: int, /) -> None:
        """Drafts up to `num_drafts` tokens for each request.

        `states` are what `observe` returned for the token before each request's newest, [requests, state_size].
        """


class DrafterParts(NamedTuple):
    """What a drafter is built from."""

    weights: Weights  # Those of its own checkpoint, which for MTP layers is the target's.
    shard: Shard  # This rank's slice of the spec's shape, as if there were one stage. Without a shape, the target's.
    positions: int  # Its RoPE tables need this many rows.
    target: Decoder  # This stage of the target. It has the head, and the embedding only if it is the first stage too.
    target_weights: Weights  # For a drafter that needs the target's embedding where this stage lacks it.


class DrafterClass(Protocol):
    def __call__(self, spec: Any, parts: DrafterParts, /) -> Drafter:
        """Loads a drafter. It also runs on the meta device, to check the checkpoint's names and shapes."""
