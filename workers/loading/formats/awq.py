"""AWQ's GEMM layout: [inputs, outputs] packed along the outputs, the even ones of each eight first."""

import torch
from msgspec.structs import replace

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats import parts
from hocket.workers.loading.formats.stored import Fields, Module, Stored

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)


def read(module: Module, scheme: Scheme) -> Stored:
    width, count = parts.words(module.outputs, 4), parts.group_count(module, scheme)
    codes = Fields(module.get("qweight", (torch.int32,), (module.inputs, width)).T, 4, _PLACES, axis=0)
    scales = module.get("scales", parts.FLOATS, (count, module.outputs))
    zeros = parts.unpacked(Fields(module.get("qzeros", (torch.int32,), (count, width)), 4, _PLACES), *scales.shape)
    symmetric = not scheme.zero and bool((zeros == 8).all())
    scheme = replace(parts.as_wide_as(scheme, scales), zero=None if symmetric else "integer", shuffled=False)
    return Stored(scheme, codes, scales.T, None if symmetric else zeros.T)
