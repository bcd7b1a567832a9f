"""MLX's affine format: `scale * code + bias`."""

import torch

from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats import parts
from hocket.workers.loading.formats.stored import Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    bits, shape = CODE_BITS[scheme.code], (module.outputs, parts.group_count(module, scheme))
    codes = module.get("weight", (torch.uint32,), (module.outputs, parts.words(module.inputs, bits)))
    scales, biases = module.get("scales", parts.FLOATS, shape), module.get("biases", parts.FLOATS, shape)
    return Stored(parts.as_wide_as(scheme, scales), parts.in_order(codes.view(torch.uint8), bits), scales, biases)
