"""GPTQ: `qweight` is [inputs, outputs] packed along the inputs, and `qzeros` is packed along the outputs."""

import torch
from msgspec.structs import replace

from hocket.runtime.model.schemes import CODE_BITS, Scheme
from hocket.workers.formats import parts
from hocket.workers.formats.stored import Module, Stored


def read(module: Module, scheme: Scheme, zero_offset: int) -> Stored:
    """Version 1 stores each zero less one, so that 0 wraps around."""
    bits, outputs, count = CODE_BITS[scheme.code], module.outputs, parts.group_count(module, scheme)
    codes = module.get("qweight", (torch.int32,), (parts.words(module.inputs, bits), outputs))
    scales = module.get("scales", parts.FLOATS, (count, outputs))
    packed = module.get("qzeros", (torch.int32,), (count, parts.words(outputs, bits)))
    zeros = (parts.unpacked(parts.in_order(packed.view(torch.uint8), bits), count, outputs) + zero_offset) & 2**bits - 1
    symmetric = not scheme.zero and bool((zeros == 2 ** (bits - 1)).all())
    groups = parts.shuffled_groups(module, "g_idx", scheme)
    scheme = replace(
        parts.as_wide_as(scheme, scales), zero=None if symmetric else "integer", shuffled=groups is not None
    )
    return Stored(scheme, parts.in_order(codes.T, bits), scales.T, None if symmetric else zeros.T, groups=groups)
