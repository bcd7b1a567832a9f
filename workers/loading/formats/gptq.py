"""GPTQ: `qweight` is [inputs, outputs] packed along the inputs, and `qzeros` is packed along the outputs."""

import torch
from msgspec.structs import replace

from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats import parts
from hocket.workers.loading.formats.stored import Module, Stored

_ONES = {4: 0x11111111, 8: 0x01010101}


def read(module: Module, scheme: Scheme, version: int) -> Stored:
    """Version 1 stores each zero less one. The ones come off a whole word, so a zero of 0 borrows from the next."""
    bits, outputs, count = CODE_BITS[scheme.code], module.outputs, parts.group_count(module, scheme)
    codes = module.get("qweight", (torch.int32,), (parts.words(module.inputs, bits), outputs))
    scales = module.get("scales", parts.FLOATS, (count, outputs))
    packed = module.get("qzeros", (torch.int32,), (count, parts.words(outputs, bits)))
    packed = packed + _ONES[bits] if version == 1 else packed
    zeros = parts.unpacked(parts.in_order(packed.view(torch.uint8), bits), count, outputs)
    symmetric = not scheme.zero and bool((zeros == 2 ** (bits - 1)).all())
    groups = parts.shuffled_groups(module, "g_idx", scheme)
    scheme = replace(
        parts.as_wide_as(scheme, scales), zero=None if symmetric else "integer", shuffled=groups is not None
    )
    return Stored(scheme, parts.in_order(codes.T, bits), scales.T, None if symmetric else zeros.T, groups=groups)
