"""Reads ModelOpt's NVFP4: e2m1 codes, an e4m3 scale for each group, and a second scale for the whole matrix."""

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.encodings import count_groups, read_global_scale, read_nibbles
from hocket.workers.loading.formats.stored import Module, Stored


def read(module: Module, scheme: Scheme) -> Stored:
    return Stored(
        scheme=scheme,
        codes=read_nibbles(module, "weight"),
        scales=module.get("weight_scale", (torch.float8_e4m3fn,), (module.outputs, count_groups(module, scheme))),
        gain=read_global_scale(module, "weight_scale_2"),
    )
