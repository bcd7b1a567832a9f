"""Makes up how many drafts each request accepts, so that benchmarks can time speculation with random weights."""

import math

import numpy as np
from numpy.typing import NDArray

# Multiples of these fill the unit interval evenly, so that even a short run has the wanted mean.
_STEP_STRIDE = (math.sqrt(5) - 1) / 2
_SLOT_STRIDE = math.sqrt(2) - 1


class ForcedAcceptance:
    """As with a real drafter, each draft has the same chance to be accepted once those before it are."""

    def __init__(self, tokens_per_step: float, max_drafts: int) -> None:
        exponents = np.arange(1, max_drafts + 1)
        low = 0.0
        high = 1.0
        for _ in range(50):
            rate = (low + high) / 2
            if 1 + (rate**exponents).sum() < tokens_per_step:
                low = rate
            else:
                high = rate
        self._chances = low**exponents  # that a request accepts at least one draft, at least two, and so on

    def num_accepted(self, step_number: int, slots: list[int]) -> NDArray[np.int32]:
        points = (step_number * _STEP_STRIDE + np.array(slots) * _SLOT_STRIDE) % 1
        accepted: NDArray[np.int32] = (points[:, None] < self._chances).sum(1, dtype=np.int32)
        return accepted
