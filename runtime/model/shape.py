"""A model as plain data: all that the planner and the workers need to know, whatever its family."""

from msgspec import Struct

from hocket.runtime.model.quantization import Quantization


class RopeShape(Struct, frozen=True):
    """Channel pair i turns by `position * theta ** (-2i / head size) * slowdowns[i]`."""

    theta: float
    slowdowns: tuple[float, ...]
    gain: float = 1.0  # multiplies queries and keys
    reach: int = 0  # the context that the scaling is meant for, if it names one


class ExpertNames(Struct, frozen=True):
    """One way to spell a layer's experts. With "{}" each has its own tensors, and otherwise they are stacked.

    Without `up`, it follows the gate in one tensor.
    """

    router: str
    gate: str
    up: str | None
    down: str


class ExpertsShape(Struct, frozen=True):
    count: int
    top_k: int
    inner: int
    normalize: bool
    layers: frozenset[int]
    spellings: tuple[ExpertNames, ...]


class ModelShape(Struct, frozen=True):
    vocabulary: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_size: int
    windows: tuple[int | None, ...]  # one for each layer
    max_positions: int
    rope: RopeShape
    norm_eps: float
    gate: str
    tied_head: bool
    dtype: str | None  # of the stored weights, if config.json says
    attention_scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    experts: ExpertsShape | None = None
    quantization: Quantization | None = None

    @property
    def layers(self) -> int:
        return len(self.windows)
