"""Builds a rank's drafter, beside the last stage of the target."""

import contextlib
import pkgutil
from collections.abc import Callable, Iterator

from hocket.runtime.errors import ConfigError
from hocket.runtime.model.drafters.speculation import Speculation, drafter_shard
from hocket.runtime.model.drafters.table import DRAFTER_CLASSES
from hocket.runtime.model.parallel_layout import ParallelLayout
from hocket.runtime.model.shape import ModelShape
from hocket.workers.drafters.protocol import Drafter, DrafterClass, DrafterParts
from hocket.workers.loading.weights import RandomSource, SafetensorsSource, Weights, open_source
from hocket.workers.models.decoder import Decoder


class UnreadableDrafterError(ConfigError):
    """A drafter's tensors are not those that its config describes."""


class DrafterLoader:
    """Has a drafter's checkpoint open. Make one with `open_drafter`."""

    def __init__(self, speculation: Speculation, source: SafetensorsSource | RandomSource) -> None:
        self._spec = speculation.spec
        self._source = source
        self._drafter_class: DrafterClass = pkgutil.resolve_name(DRAFTER_CLASSES[type(speculation.drafter)])

    def check(self, target: Decoder, target_weights: Weights) -> None:
        """Checks every name and shape, without reading any weights. `target` is whole, and on the meta device."""
        if not isinstance(self._source, SafetensorsSource):
            return
        try:
            self.load(target, target_weights, ParallelLayout(), rank=0, positions=0)
            self._source.check_all_used()
        except ConfigError as error:
            raise UnreadableDrafterError(str(error)) from None

    def load(
        self,
        target: Decoder,
        target_weights: Weights,
        parallel: ParallelLayout,
        rank: int,
        positions: int,
        progress: Callable[[int], None] = lambda done: None,
    ) -> tuple[Drafter, int]:
        """Returns the drafter, and the bytes that it has taken from its own checkpoint."""
        shard = drafter_shard(self._spec, parallel, rank) if self._spec.shape else target.shard
        if isinstance(self._source, SafetensorsSource) and target.device.type != "meta":
            self._source.start_reading_ahead(shard.layers)
        weights = Weights(self._source, target.device, target.dtype, progress, target_weights.eight_bit)
        parts = DrafterParts(
            weights=weights, shard=shard, positions=positions, target=target, target_weights=target_weights
        )
        drafter = self._drafter_class(self._spec, parts)
        return drafter, weights.bytes


@contextlib.contextmanager
def open_drafter(speculation: Speculation | None, target: ModelShape) -> Iterator[DrafterLoader | None]:
    if speculation is None:
        yield None
        return
    with open_source(speculation.weights, speculation.spec.shape or target) as source:
        yield DrafterLoader(speculation, source)
