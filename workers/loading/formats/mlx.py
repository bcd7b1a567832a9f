"""Reads MLX's affine format, in which a weight is `scale * code + bias`."""

import torch

from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats.encodings import (
    FLOATS,
    count_groups,
    lowest_first,
    num_int32_words,
    with_scale_width,
)
from hocket.workers.loading.formats.stored import Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    bits = CODE_BITS[scheme.code]
    scales_shape = (module.outputs, count_groups(module, scheme))
    weight = module.get("weight", (torch.uint32,), (module.outputs, num_int32_words(module.inputs, bits)))
    scales = module.get("scales", FLOATS, scales_shape)
    biases = module.get("biases", FLOATS, scales_shape)
    return Stored(
        scheme=with_scale_width(scheme, scales),
        codes=lowest_first(weight.view(torch.uint8), bits),
        scales=scales,
        zeros=biases,
    )
