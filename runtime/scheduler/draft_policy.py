"""Chooses how many drafts each step verifies and proposes.

Drafts cost arithmetic, which a full batch does not have to spare, and they pay only if they are accepted. So the policy
takes the number that yields the most tokens a second, by a model of a step's time and the acceptance that it has seen.
"""

import bisect
from collections import deque
from collections.abc import Callable, Sequence

from hocket.runtime.model.drafters.speculation import Speculation
from hocket.runtime.planning.planner import EnginePlan
from hocket.runtime.protocol.frontend_messages import Acceptance
from hocket.runtime.protocol.graph_sizes import decode_graph_sizes
from hocket.runtime.protocol.worker_messages import StepPlan
from hocket.runtime.scheduler.joint_step import LEAST_SHARED_TOKENS

# It takes a number of requests, their mean context, and a number of drafts.
StepSeconds = Callable[[int, int, int], float]

# Without evidence, a draft is assumed to be accepted this often. The assumption weighs as much as one trial.
ASSUMED_RATE = 0.6
# Evidence fades by this factor in each step. After drafting has stopped, the assumption so regains its weight and
# drafts are tried again, which costs about 0.6% of the speed if they are never accepted.
FADING = 0.99
# Evidence counts as at most this many trials, so that a change in the acceptance soon shows.
MAX_TRIALS = 64
_CONTEXT_STEP = 256  # Contexts are rounded up to a multiple of this, so that the cost model's cache has them.


class AcceptanceRates:
    """For each position of a draft, how often it is accepted once those before it are."""

    def __init__(self, max_drafts: int) -> None:
        self._trials = [0.0] * max_drafts
        self._hits = [0.0] * max_drafts

    def record(self, acceptance: Acceptance) -> None:
        """A request without a draft counts as a rejection, because its part of the step was paid for all the same."""
        num_trials = acceptance.num_requests
        for position, num_accepted in enumerate(acceptance.accepted):
            self._trials[position] += num_trials
            self._hits[position] += num_accepted
            if self._trials[position] > MAX_TRIALS:
                self._hits[position] *= MAX_TRIALS / self._trials[position]
                self._trials[position] = MAX_TRIALS
            num_trials = num_accepted

    def fade(self) -> None:
        self._trials = [trials * FADING for trials in self._trials]
        self._hits = [hits * FADING for hits in self._hits]

    def tokens_per_step(self) -> list[float]:
        """The tokens that a request can expect of a step, by the number of drafts."""
        expected = [1.0]
        rate = ASSUMED_RATE
        chance = 1.0  # that all drafts so far are accepted
        for trials, hits in zip(self._trials, self._hits, strict=True):
            rate = (hits + rate) / (trials + 1)  # A position is assumed to be like the one before it.
            chance *= rate
            expected.append(expected[-1] + chance)
        return expected


class DraftPolicy:
    def __init__(self, speculation: Speculation, plan: EnginePlan, pp_size: int, step_seconds: StepSeconds) -> None:
        assert plan.drafter
        self._speculation = speculation
        self._draft_counts = speculation.draft_counts
        self._verified_tokens = plan.drafter.verified_tokens
        self._graph_sizes = decode_graph_sizes(plan.num_slots)
        self._has_cascade = plan.shares_pages
        self._step_seconds = step_seconds
        self._rates = AcceptanceRates(speculation.max_drafts)
        # In a pipeline, the requests of a step got their drafts in any of this many steps before it.
        self._recent_proposals = deque([0], maxlen=pp_size)

    def record(self, acceptance: Acceptance) -> None:
        self._rates.record(acceptance)

    def set_draft_counts(self, steps: Sequence[StepPlan], num_shared_tokens: int) -> None:
        """Gives the steps of all dp ranks the same numbers, since they run the same graphs.

        `num_shared_tokens` is the most tokens that cascade attention could spare any dp rank from reading.
        """
        self._rates.fade()
        busiest = max(steps, key=lambda step: len(step.samples))
        counts = self._counts_that_fit(len(busiest.samples))
        num_drafts = 0
        if all(map(_only_decodes, steps)):
            num_drafts = max(count for count in counts if count <= max(self._recent_proposals))
        # A step with prompts in it verifies nothing. So drafts would be wasted while a prompt is half read.
        all_sample = all(len(step.samples) == len(step.slots) for step in steps)
        num_proposals = self._best_count(counts, busiest, num_shared_tokens) if all_sample else 0
        self._recent_proposals.append(num_proposals)
        for step in steps:
            step.num_drafts = num_drafts
            step.num_proposals = num_proposals

    def _counts_that_fit(self, num_requests: int) -> list[int]:
        padded = self._graph_sizes[bisect.bisect_left(self._graph_sizes, num_requests)]
        tokens_per_request = self._speculation.request_tokens
        fitting = [count for count in self._draft_counts if padded * tokens_per_request(count) <= self._verified_tokens]
        return [0, *fitting]

    def _best_count(self, counts: list[int], step: StepPlan, num_shared_tokens: int) -> int:
        if len(counts) == 1 or not self._speculation.adaptive:
            return counts[-1]
        num_requests = len(step.slots)
        num_keys = sum(step.starts) + sum(step.counts)
        uses_cascade = self._has_cascade and num_shared_tokens >= LEAST_SHARED_TOKENS
        tokens_per_step = self._rates.tokens_per_step()

        def tokens_per_second(count: int) -> float:
            # Only a step without drafts reads a shared prefix once for all its requests.
            keys_read = num_keys - num_shared_tokens if uses_cascade and not count else num_keys
            context = (max(keys_read, 0) // num_requests // _CONTEXT_STEP + 1) * _CONTEXT_STEP
            return tokens_per_step[count] / self._step_seconds(num_requests, context, count)

        return max(counts, key=tokens_per_second)


def _only_decodes(step: StepPlan) -> bool:
    has_one_token_each = len(step.samples) == len(step.slots) == sum(step.counts)
    return has_one_token_each and not step.new_slots and not step.prompt_spans
