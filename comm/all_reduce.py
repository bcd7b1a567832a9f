"""The ways to sum a layer's parts. Each starts a sum, and returns what finishes it."""

from collections.abc import Callable

from torch import Tensor

from hocket.comm.process_group import Group
from hocket.kernels.all_reduce import finish, publish, relay
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import QuantizedActivations

# Adds the sum to the residual in place, and returns that normalized. It fills any room for the same in 8 bits.
Finish = Callable[[Tensor, Norm, QuantizedActivations | None], Tensor]
AddAndNorm = Callable[[Tensor, Norm, Tensor, QuantizedActivations | None], Tensor]


def all_reduce(part: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    group.all_reduce(part)
    return lambda x, norm, rounded: add_and_norm(x, norm, part, rounded)


def overlapped_all_reduce(part: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    wait = group.start_all_reduce(part)

    def arrive(x: Tensor, norm: Norm, rounded: QuantizedActivations | None) -> Tensor:
        wait()
        return add_and_norm(x, norm, part, rounded)

    return arrive


def one_shot_all_reduce(part: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    box = group.symmetric_buffer
    assert box
    publish(part, box, two_shot=False)
    return lambda x, norm, rounded: finish(x, norm, box, False, rounded)


def two_shot_all_reduce(part: Tensor, group: Group, add_and_norm: AddAndNorm) -> Finish:
    box = group.symmetric_buffer
    assert box
    publish(part, box, two_shot=True)
    relay(len(part), box)
    return lambda x, norm, rounded: finish(x, norm, box, True, rounded)


REDUCTIONS = {
    way.__name__: way for way in (all_reduce, overlapped_all_reduce, one_shot_all_reduce, two_shot_all_reduce)
}
