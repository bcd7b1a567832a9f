"""The recurrent layers' memory: a slot for each row, and then one for each snapshot."""

import torch

from hocket.kernels.gated_delta.forward import State
from hocket.workers.models.decoder import Decoder


class States:
    def __init__(self, model: Decoder, slots: int) -> None:
        self.layers: dict[int, State] = {}
        self.tensors: list[torch.Tensor] = []  # each [layers, slots, ...]
        if delta := model.shape.delta:
            layers, heads = sorted(delta.layers.intersection(model.shard.layers)), len(model.shard.key_heads)
            recent = delta.conv_kernel_size - 1, heads * delta.channels
            memory = heads * delta.group, delta.key_size, delta.value_size
            for size, dtype in (recent, model.dtype), (memory, torch.float32):
                self.tensors.append(torch.empty(len(layers), slots, *size, dtype=dtype, device=model.device))
            self.layers = {layer: State(*(x[i] for x in self.tensors)) for i, layer in enumerate(layers)}

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        for to, source in pairs:
            for x in self.tensors:
                x[:, to].copy_(x[:, source])
