"""Rotary position embeddings as plain data. rope_scaling.py reads them from a config."""

from msgspec import Struct


class RopeShape(Struct, frozen=True):
    """Channel pair i rotates by `position * theta ** (-2i / size) * frequency_scales[i]`.

    A head's channels beyond `size` do not rotate.
    """

    theta: float
    frequency_scales: tuple[float, ...]
    gain: float = 1.0  # Queries and keys are multiplied by this.
    scaled_context: int = 0  # The context length that the scaling is meant for, if it names one.

    @property
    def size(self) -> int:
        return 2 * len(self.frequency_scales)


NO_ROPE = RopeShape(theta=1.0, frequency_scales=())
