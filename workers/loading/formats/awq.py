"""Reads AWQ's GEMM layout. `qweight` is [inputs, outputs], packed along the outputs, and so is `qzeros`."""

import torch
from msgspec.structs import replace

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.encodings import FLOATS, count_groups, num_int32_words, unpack_all, with_scale_width
from hocket.workers.loading.formats.stored import BitFields, Module, Stored

_BITS = 4
_SYMMETRIC_ZERO = 8
_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # Of a word's eight outputs, the even ones come first.


def read(module: Module, scheme: Scheme) -> Stored:
    num_words = num_int32_words(module.outputs, _BITS)
    num_groups = count_groups(module, scheme)
    qweight = module.get("qweight", (torch.int32,), (module.inputs, num_words))
    scales = module.get("scales", FLOATS, (num_groups, module.outputs))
    qzeros = module.get("qzeros", (torch.int32,), (num_groups, num_words))

    zeros = unpack_all(BitFields(words=qzeros, bits=_BITS, places=_PLACES), num_groups, module.outputs)
    symmetric = not scheme.zero and bool((zeros == _SYMMETRIC_ZERO).all())
    scheme = with_scale_width(scheme, scales)
    return Stored(
        scheme=replace(scheme, zero=None if symmetric else "integer", shuffled=False),
        codes=BitFields(words=qweight.T, bits=_BITS, places=_PLACES, axis=0),
        scales=scales.T,
        zeros=None if symmetric else zeros.T,
    )
