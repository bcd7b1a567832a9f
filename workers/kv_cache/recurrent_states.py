"""The recurrent layers' memory. It has a slot for each running request, and then one for each snapshot."""

import torch

from hocket.kernels.gated_delta.forward import State
from hocket.workers.models.protocol import GenerativeModel


class States:
    def __init__(self, model: GenerativeModel, num_slots: int) -> None:
        layers = sorted(model.shape.recurrent_layers.intersection(model.shard.layers))
        self.tensors: list[torch.Tensor] = []  # One [layers, slots, ...] for each field of State.
        for state in model.shape.state_tensors(model.shard):
            dtype = torch.float32 if state.float32 else model.dtype
            self.tensors.append(torch.empty(len(layers), num_slots, *state.shape, dtype=dtype, device=model.device))
        self.layers: dict[int, State] = {}
        for index, layer in enumerate(layers):
            self.layers[layer] = State(*(tensor[index] for tensor in self.tensors))

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        """Copies the state of all layers, for each pair of a target slot and a source slot."""
        for target, source in pairs:
            for tensor in self.tensors:
                tensor[:, target].copy_(tensor[:, source])
