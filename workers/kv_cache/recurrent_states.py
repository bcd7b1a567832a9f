"""The recurrent layers' memory. It has a slot for each running request, and then one for each snapshot.

A token cannot be taken out of a state again. So a step that verifies drafts leaves the states as they are, and writes
a log of its tokens. Once it is known how many of those were kept, `commit` folds them in.
"""

from typing import Protocol, cast

import torch
from torch import Tensor

from hocket.kernels.gated_delta.layer import State
from hocket.runtime.model.specs.protocols import StateTensor
from hocket.workers.kernel_table import Kernels, Role
from hocket.workers.layers.lookup import attention_class
from hocket.workers.models.protocol import GenerativeModel


class CommitLog(Protocol):
    def __call__(self, states: State, slots: Tensor, counts: Tensor, /) -> None:
        """Does `States.commit`. Each tensor of `states` has a first dimension for the layers."""


class LoggingClass(Protocol):
    """The class of a recurrent block whose spec has `log_tensors`."""

    commit_role: Role[CommitLog]


class States:
    def __init__(
        self,
        model: GenerativeModel,
        num_slots: int,
        num_request_slots: int = 0,
        max_queries: int = 1,
        kernels: Kernels | None = None,
    ) -> None:
        """If `max_queries` is above 1, the first `num_request_slots` slots get a log for that many tokens."""
        self.layers: dict[int, State] = {}
        self.tensors: list[Tensor] = []  # Each is [layers, slots, ...].
        self._commit: CommitLog | None = None
        layers = sorted(model.shape.recurrent_layers.intersection(model.shard.layers))
        if not layers:
            return

        def allocate(tensor: StateTensor, *counts: int) -> Tensor:
            dtype = torch.float32 if tensor.float32 else model.dtype
            return torch.empty(len(layers), *counts, *tensor.shape, dtype=dtype, device=model.device)

        spec = model.shape.layer_specs[layers[0]].attention
        self.tensors = [allocate(tensor, num_slots) for tensor in spec.state_tensors(model.shard)]
        log = []
        if max_queries > 1:
            log_tensors = spec.log_tensors(model.shard)
            assert log_tensors is not None, "The planner refuses speculation with layers that keep no log."
            assert kernels is not None
            log = [allocate(tensor, num_request_slots, max_queries) for tensor in log_tensors]
            self._commit = kernels.for_role(cast(LoggingClass, attention_class(spec)).commit_role)

        conv, recurrent = self.tensors
        self._all_layers = State(conv, recurrent, log)
        for index, layer in enumerate(layers):
            self.layers[layer] = self._all_layers.of_layer(index)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Copies the state of all layers, for each pair of a target slot and a source slot."""
        for target, source in pairs:
            for tensor in self.tensors:
                tensor[:, target].copy_(tensor[:, source])

    def commit(self, slots: Tensor, counts: Tensor) -> None:
        """Folds the first `counts[i]` logged tokens of `slots[i]` into its states, without waiting for the device.

        Both are int32, and a slot of -1 is padding. It must run exactly once between a step that verified a request's
        drafts and the next use of that request's states.
        """
        if self._commit and len(slots):
            self._commit(self._all_layers, slots, counts)
