"""The recurrent layers' memory: a slot for each row, and then one for each snapshot."""

import torch

from hocket.kernels.gated_delta.forward import State
from hocket.workers.models.protocol import GenerativeModel


class States:
    def __init__(self, model: GenerativeModel, slots: int) -> None:
        self.layers: dict[int, State] = {}
        self.tensors: list[torch.Tensor] = []  # each [layers, slots, ...]
        layers = sorted(model.shape.recurrent_layers.intersection(model.shard.layers))
        for state in model.shape.state_tensors(model.shard):
            dtype = torch.float32 if state.float32 else model.dtype
            self.tensors.append(torch.empty(len(layers), slots, *state.shape, dtype=dtype, device=model.device))
        self.layers = {layer: State(*(x[i] for x in self.tensors)) for i, layer in enumerate(layers)}

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for to, source in pairs:
            for x in self.tensors:
                x[:, to].copy_(x[:, source])
