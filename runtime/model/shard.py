"""The slice of each of a model's dimensions that one rank holds. sharding.py decides on the slices."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Shard:
    """Most of these names are also keys in the output of `hocket plan --json`."""

    layers: range
    heads: range  # The query heads.
    kv_heads: range
    key_heads: range  # The heads of recurrent layers.
    inner: range  # The intermediate channels of a dense MLP.
    vocabulary: range
    # The rows of the embedding and of the head. Every rank has equally many, so that logits gather evenly. The last
    # rank's may end in padding.
    vocabulary_slots: int
    routed: range  # The experts that this rank sends tokens to: those of all dp ranks with its tp rank.
    experts: range  # The experts whose weights it holds.
    expert_inner: range  # The intermediate channels of each of those experts.
    shared_inner: range  # The intermediate channels of the shared expert.
    first: bool  # Whether it is in the first pipeline stage, which has the embedding.
    last: bool  # Whether it is in the last pipeline stage, which has the head.


def channels_of(heads: range, head_dim: int, offset: int = 0) -> range:
    """The channels of those heads, in a tensor where head 0 starts at `offset`."""
    return range(offset + heads.start * head_dim, offset + heads.stop * head_dim)
