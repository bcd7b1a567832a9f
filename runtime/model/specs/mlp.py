"""The dense gated MLP. It runs in workers/layers/mlp.py."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.protocols import KernelChoices
from hocket.runtime.model.specs.tensors import Matrix, ModuleKind, SmallTensor, column_parallel, row_parallel


def projection_names(module: str) -> list[str]:
    return [f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj"]


def mlp_matrices(
    names: Sequence[str], hidden_size: int, intermediate_size: int, own_channels: range, bias: bool = False
) -> list[Matrix]:
    """The gate, up and down projections of those names, for a rank that holds those intermediate channels."""
    gate, up, down = names
    return [
        column_parallel(gate, intermediate_size, hidden_size, own_channels, bias=bias),
        column_parallel(up, intermediate_size, hidden_size, own_channels, bias=bias),
        row_parallel(down, hidden_size, intermediate_size, own_channels, bias=bias),
    ]


class MLPSpec(Struct, frozen=True, tag="mlp"):
    hidden_size: int
    intermediate_size: int
    bias: bool = False

    def matrices(self, shard: Shard) -> list[Matrix]:
        return mlp_matrices(projection_names("mlp"), self.hidden_size, self.intermediate_size, shard.inner, self.bias)

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        return []

    @property
    def num_experts(self) -> int:
        return 0

    def expert_matrices(self, shard: Shard) -> list[Matrix]:
        return []

    def modules(self, whole: Shard) -> Iterator[tuple[str, ModuleKind]]:
        for matrix in self.matrices(whole):
            yield matrix.name, matrix.kind

    def activation_width(self, shard: Shard, dp_size: int, expert_copies: int) -> int:
        return 3 * len(shard.inner)

    def kernels(self, all_to_all: bool) -> KernelChoices:
        return {}
