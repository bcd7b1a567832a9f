"""Checks the results of what `hocket bench comm` times: eagerly, and on GPUs from a CUDA graph too."""

from collections.abc import Callable

import torch
from torch import Tensor

from hocket.comm import checks
from hocket.comm.all_reduce import AddAndNorm, Finish
from hocket.comm.checks import Check
from hocket.comm.process_group import Group
from hocket.kernels.norm import Norm
from hocket.workers.runners.graphs import Graphs

# A buffer of this size spans many of the allocator's segments, and fills every queue between two GPUs.
LARGE_BYTES = {"cuda": 2**28, "cpu": 2**25}
Reduction = Callable[[Tensor, Group, AddAndNorm], Finish]


def collective_checks(group: Group, pair: Group, x: Tensor) -> list[Check]:
    """`x` has a row for each rank of the group. `pair` is a group of one on the ranks outside it."""
    found = [checks.all_reduce_check(group, x), checks.all_gather_check(group, x), checks.all_to_all_check(group, x)]
    if pair.size > 1:
        found += [checks.send_check(pair, x, sender) for sender in (0, 1)]
    return found


def sum_check(name: str, reduction: Reduction, group: Group, add_and_norm: AddAndNorm, like: Tensor) -> Check:
    """The residual must gain the sum of all ranks' partial outputs."""
    residual = torch.empty_like(like)
    partial = torch.empty_like(like)
    norm = Norm(torch.ones_like(like[0]), 1e-6)

    def fill(trial: int) -> None:
        residual.fill_(1)
        partial.copy_(checks.summand(like, group, trial))

    return Check(
        name=f"sum ({name})",
        fill=fill,
        run=lambda: reduction(partial, group, add_and_norm)(residual, norm, None),
        result=residual,
        expected=lambda trial: checks.pattern(like, trial) + 1,
    )


def verify_everywhere(check: Check) -> int:
    """Raises WrongResult, or returns how many results were right. Each replay has new numbers."""
    check.verify(trial=1)
    if not check.result.is_cuda:
        return 1

    def captured() -> Tensor:
        check.run()
        return check.result

    graphs = Graphs()
    graphs.capture(check.name, captured)
    for trial in 2, 3:
        check.verify(trial, lambda: graphs.replay(check.name), where=", replayed from a CUDA graph,")
    check.verify(trial=4, where=", after a CUDA graph,")
    return 4
