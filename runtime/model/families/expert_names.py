"""The ways of naming experts' tensors that several families have. `block` is the module that holds the experts."""

from hocket.runtime.model.specs.moe import ExpertNames


def separate(block: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj") -> ExpertNames:
    """Each expert has its own three tensors."""
    expert = block + ".experts.{}"
    return ExpertNames(
        router=f"{block}.gate.weight",
        gate=f"{expert}.{gate}.weight",
        up=f"{expert}.{up}.weight",
        down=f"{expert}.{down}.weight",
    )


def stacked(block: str, router: str = "gate") -> ExpertNames:
    """All experts are in two tensors, as transformers holds them in memory."""
    return ExpertNames(
        router=f"{block}.{router}.weight",
        gate=f"{block}.experts.gate_up_proj",
        up=None,
        down=f"{block}.experts.down_proj",
    )


def mlx(block: str, router: str = "gate") -> ExpertNames:
    """All experts are in three tensors, as MLX saves them."""
    return ExpertNames(
        router=f"{block}.{router}.weight",
        gate=f"{block}.switch_mlp.gate_proj.weight",
        up=f"{block}.switch_mlp.up_proj.weight",
        down=f"{block}.switch_mlp.down_proj.weight",
    )


USUAL_SPELLINGS = (separate("mlp"), stacked("mlp"), mlx("mlp"))
