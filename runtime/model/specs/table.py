"""The kinds of block that a layer can have. msgspec needs these unions to decode a model in another process."""

from msgspec import Struct

from hocket.runtime.model.specs.gated_delta_net import GatedDeltaNetSpec
from hocket.runtime.model.specs.gqa import GQASpec
from hocket.runtime.model.specs.mla import MLASpec
from hocket.runtime.model.specs.mlp import MLPSpec
from hocket.runtime.model.specs.moe import MoESpec
from hocket.runtime.model.specs.protocols import AttentionSpec, FeedForwardSpec

AttentionKind = GQASpec | MLASpec | GatedDeltaNetSpec
FeedForwardKind = MLPSpec | MoESpec


class LayerSpec(Struct, frozen=True, cache_hash=True):
    attention: AttentionKind
    feed_forward: FeedForwardKind

    @property
    def blocks(self) -> tuple[AttentionSpec, FeedForwardSpec]:
        """Both blocks. The annotation also makes mypy check every kind against its protocol."""
        return self.attention, self.feed_forward
