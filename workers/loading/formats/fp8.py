"""FP8 (e4m3) with a scale for the matrix, each row or each block. All tools store the codes alike."""

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.parts import FLOATS, group_count, row_scales
from hocket.workers.loading.formats.stored import Fields, Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    codes = module.get("weight", (torch.float8_e4m3fn,), (module.outputs, module.inputs)).view(torch.uint8)
    suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"  # Both multiply.
    if not scheme.group:
        return Stored(scheme, Fields(codes, 8), row_scales(module, suffix))
    rows, columns = -(-module.outputs // scheme.span), group_count(module, scheme)
    scales = module.get(suffix, FLOATS, (rows, columns), (rows, 1, columns, 1))  # The second is ModelOpt's.
    return Stored(scheme, Fields(codes, 8), scales.reshape(rows, columns))
