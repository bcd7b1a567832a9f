"""Reads FP8 (e4m3) with per-tensor, per-channel or per-block scales. All tools store the codes alike."""

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.encodings import FLOATS, count_groups, read_row_scales
from hocket.workers.loading.formats.stored import BitFields, Module, Stored, ceil_div


def read(module: Module, scheme: Scheme) -> Stored:
    weight = module.get("weight", (torch.float8_e4m3fn,), (module.outputs, module.inputs))
    codes = BitFields(words=weight.view(torch.uint8), bits=8)
    # Despite its name, `weight_scale_inv` multiplies the codes just as `weight_scale` does.
    suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
    if not scheme.group:
        return Stored(scheme=scheme, codes=codes, scales=read_row_scales(module, suffix))

    row_blocks = ceil_div(module.outputs, scheme.span)
    column_blocks = count_groups(module, scheme)
    modelopt_shape = (row_blocks, 1, column_blocks, 1)
    scales = module.get(suffix, FLOATS, (row_blocks, column_blocks), modelopt_shape)
    return Stored(scheme=scheme, codes=codes, scales=scales.reshape(row_blocks, column_blocks))
