"""The figure that the benchmarks give for speculative decoding."""

from collections.abc import Sequence


def tokens_per_step(output_lens: Sequence[int], num_accepted_drafts: int) -> float | None:
    """Returns the mean tokens that a request gained in a decode step, or None if there was no such step.

    An answer's first token is left out, since it comes from the prompt's step, which has no drafts.
    """
    num_decoded = sum(length - 1 for length in output_lens if length)
    num_steps = num_decoded - num_accepted_drafts
    return num_decoded / num_steps if num_steps > 0 else None
