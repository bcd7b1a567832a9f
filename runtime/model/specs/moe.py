"""A mixture of experts, and any shared expert beside it. It runs in workers/layers/moe.py."""

from collections.abc import Iterator

from msgspec import Struct

from hocket.runtime.model.shard import Shard
from hocket.runtime.model.specs.mlp import mlp_matrices, projection_names
from hocket.runtime.model.specs.protocols import SIGMOID_GATE, KernelChoice, KernelChoices
from hocket.runtime.model.specs.tensors import Matrix, ModuleKind, SmallTensor


class ExpertNames(Struct, frozen=True):
    """One way in which checkpoints name the tensors of a layer's experts.

    With "{}" in the names, each expert has its own tensors. Otherwise each tensor is a stack of all experts.
    """

    router: str
    gate: str
    up: str | None  # None if the up projection follows the gate in one tensor.
    down: str


class SharedExpert(Struct, frozen=True):
    """An MLP that every token passes, beside its routed experts."""

    name: str
    intermediate_size: int
    gated: bool = False  # Whether its result is scaled by the sigmoid of one more projection of the token.


class MoESpec(Struct, frozen=True, tag="moe"):
    hidden_size: int
    count: int
    top_k: int
    intermediate_size: int
    spellings: tuple[ExpertNames, ...]
    normalize: bool = True  # Whether the weights of a token's experts are scaled to sum to 1.
    scale: float = 1.0
    sigmoid: bool = False  # Whether scores are sigmoids, with a correction bias that affects only the choice.
    groups: int = 1
    top_groups: int = 1  # A token's experts come from this many of the groups.
    shared: SharedExpert | None = None
    bias: bool = False  # Whether the router and the experts have biases.
    interleaved: bool = False  # Whether weights are stored as [experts, inputs, outputs], each gate beside its up.

    def matrices(self, shard: Shard) -> list[Matrix]:
        if not self.shared:
            return []
        names = projection_names(f"mlp.{self.shared.name}")
        return mlp_matrices(names, self.hidden_size, self.shared.intermediate_size, shard.shared_inner)

    def small_tensors(self, shard: Shard) -> list[SmallTensor]:
        names = self.spellings[0]
        tensors = [self.router(names), self.router_bias(names), self.correction_bias(names), self.shared_gate()]
        return [tensor for tensor in tensors if tensor]

    def router(self, names: ExpertNames) -> SmallTensor:
        return SmallTensor(names.router, (self.count, self.hidden_size))

    def router_bias(self, names: ExpertNames) -> SmallTensor | None:
        if not self.bias:
            return None
        return SmallTensor(f"{_module(names.router)}.bias", (self.count,))

    def correction_bias(self, names: ExpertNames) -> SmallTensor | None:
        if not self.sigmoid:
            return None
        return SmallTensor(f"{_module(names.router)}.e_score_correction_bias", (self.count,), dtype="float32")

    def shared_gate(self) -> SmallTensor | None:
        if not (self.shared and self.shared.gated):
            return None
        return SmallTensor(f"mlp.{self.shared.name}_gate.weight", (1, self.hidden_size))

    @property
    def num_experts(self) -> int:
        return self.count

    def expert_matrices(self, shard: Shard) -> list[Matrix]:
        names = self.spellings[0]
        modules = [_module(names.gate), _module(names.up or names.gate), _module(names.down)]
        return mlp_matrices(modules, self.hidden_size, self.intermediate_size, shard.expert_inner, self.bias)

    def modules(self, whole: Shard) -> Iterator[tuple[str, ModuleKind]]:
        kinds: dict[str, ModuleKind] = {}  # Spellings have some names in common, and each is listed once.
        for names in self.spellings:
            kinds[_module(names.router)] = "router"
            for name in filter(None, (names.gate, names.up, names.down)):
                for expert in range(self.count):
                    kinds[_module(name.format(expert))] = "projection"
        for matrix in self.matrices(whole):
            kinds[matrix.name] = matrix.kind
        if gate := self.shared_gate():
            kinds[_module(gate.name)] = "router"
        yield from kinds.items()

    def activation_width(self, shard: Shard, dp_size: int, expert_copies: int) -> int:
        routed = self.top_k * (len(shard.expert_inner) + self.hidden_size) + 4 * self.count
        width = routed * expert_copies + 3 * len(shard.shared_inner)
        if dp_size > 1:
            # At worst every token goes to every dp rank, and is held four times: sent, received, computed and returned.
            width += 4 * dp_size * (self.hidden_size + 4 * self.top_k)
        return width

    def kernels(self, all_to_all: bool) -> KernelChoices:
        choices = {"sigmoid_gate": [SIGMOID_GATE]} if self.shared_gate() else {}
        if all_to_all:
            return choices | {
                "dispatch": [
                    KernelChoice("dispatch", "routes, and packs a token once for each dp rank with any of its experts")
                ],
                "routed_experts": [
                    KernelChoice("follow_grouped_routes", "reads each expert once for the tokens of all dp ranks")
                ],
                "combine": [KernelChoice("combine", "sums what the dp ranks return, in a fixed order")],
            }
        gemv_tokens = min(4, max(1, self.count // (4 * self.top_k)))
        choices["experts"] = [
            KernelChoice("experts_gemv", "tokens seldom share an expert, so nothing is sorted", gemv_tokens),
            KernelChoice("experts_grouped", "reads each expert once for all its tokens"),
        ]
        return choices


def _module(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight")
