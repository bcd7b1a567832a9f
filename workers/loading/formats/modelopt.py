"""ModelOpt's NVFP4."""

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.parts import global_scale, group_count, nibbles
from hocket.workers.loading.formats.stored import Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    codes = nibbles(module, "weight")
    scales = module.get("weight_scale", (torch.float8_e4m3fn,), (module.outputs, group_count(module, scheme)))
    return Stored(scheme, codes, scales, gain=global_scale(module, "weight_scale_2"))
