"""The ways to sum the tp ranks' partial outputs of a layer. Each starts a sum, and returns what finishes it."""

from collections.abc import Callable

from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.all_reduce import finish, publish, relay
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import QuantizedActivations

# Adds the sum to the residual in place, and returns the residual normalized. If it is given room for quantized
# activations, it also writes the normalized values there.
Finish = Callable[[Tensor, Norm, QuantizedActivations | None], Tensor]
# Does the same with a sum that is already complete, which is its third argument.
AddAndNorm = Callable[[Tensor, Norm, Tensor, QuantizedActivations | None], Tensor]


def all_reduce(partial: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    """Sums with NCCL or gloo, in order with the computation."""
    group.all_reduce(partial)
    return lambda residual, norm, quantized: add_and_norm(residual, norm, partial, quantized)


def overlapped_all_reduce(partial: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    """Sums on the group's own stream, so that another micro-batch can compute meanwhile."""
    wait = group.start_all_reduce(partial)

    def wait_and_add(residual: Tensor, norm: Norm, quantized: QuantizedActivations | None) -> Tensor:
        wait()
        return add_and_norm(residual, norm, partial, quantized)

    return wait_and_add


def one_shot_all_reduce(partial: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    """Each rank writes its output into every peer's symmetric buffer, and then sums what it has received."""
    buffer = group.symmetric_buffer
    assert buffer
    publish(partial, buffer, two_shot=False)
    return lambda residual, norm, quantized: finish(residual, norm, buffer, False, quantized)


def two_shot_all_reduce(partial: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    """Each rank sums a slice of the outputs and relays that to its peers, which moves fewer bytes in all."""
    buffer = group.symmetric_buffer
    assert buffer
    publish(partial, buffer, two_shot=True)
    relay(len(partial), buffer)
    return lambda residual, norm, quantized: finish(residual, norm, buffer, True, quantized)
