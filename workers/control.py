"""The operations that `Frontend.control` can run on the workers.

To add one, write its function and enter it in OPERATIONS. It runs on every rank, between two steps. Its keyword
arguments and its result must be values that msgpack can carry. A HocketError goes back to the caller, and the worker
lives on. Any other exception fails the replica.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from hocket.comm.groups import Groups
from hocket.runtime.errors import EngineError, HocketError
from hocket.runtime.protocol.channel import check_encodable
from hocket.runtime.protocol.worker_messages import ControlCall, ControlReply, Failure
from hocket.workers.models.protocol import Model


class ControlTarget(NamedTuple):
    """What an operation may read or change on its rank."""

    rank: int
    groups: Groups
    model: Model


def get_expert_load(target: ControlTarget) -> dict[int, list[int]]:
    """Returns how many tokens this rank has routed to each expert, by layer."""
    if target.groups.tp.rank != 0:
        return {}  # All tp ranks route the same tokens, so the first one answers for them.
    return {layer: load.tolist() for layer, load in target.model.expert_loads().items()}


OPERATIONS: dict[str, Callable[..., object]] = {
    "get_expert_load": get_expert_load,
}


def run_control_call(call: ControlCall, target: ControlTarget) -> ControlReply:
    try:
        operation = _checked_operation(call, target)
        result = operation(target, **call.arguments)
        check_encodable(result, f"The result of {call.operation}")
    except HocketError as error:
        return ControlReply(id=call.id, rank=target.rank, error=Failure.of(error, f"Rank {target.rank}"))
    return ControlReply(id=call.id, rank=target.rank, result=result)


def _checked_operation(call: ControlCall, target: ControlTarget) -> Callable[..., object]:
    if call.operation not in OPERATIONS:
        raise EngineError(f"The workers have no operation {call.operation!r}. They have: {', '.join(OPERATIONS)}.")
    operation = OPERATIONS[call.operation]
    try:
        inspect.signature(operation).bind(target, **call.arguments)
    except TypeError as error:
        raise EngineError(f"The arguments do not fit {call.operation}: {error}.") from None
    return operation
