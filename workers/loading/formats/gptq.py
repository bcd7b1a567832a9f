"""Reads GPTQ. `qweight` is [inputs, outputs], packed along the inputs, and `qzeros` is packed along the outputs."""

import torch
from msgspec.structs import replace

from hocket.runtime.model.quantization.schemes import CODE_BITS, Scheme
from hocket.workers.loading.formats.encodings import (
    FLOATS,
    count_groups,
    lowest_first,
    num_int32_words,
    read_act_order,
    unpack_all,
    with_scale_width,
)
from hocket.workers.loading.formats.stored import Module, Stored

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}  # By the number of bits in a code.


def read(module: Module, scheme: Scheme, version: int) -> Stored:
    bits = CODE_BITS[scheme.code]
    num_groups = count_groups(module, scheme)
    qweight = module.get("qweight", (torch.int32,), (num_int32_words(module.inputs, bits), module.outputs))
    scales = module.get("scales", FLOATS, (num_groups, module.outputs))
    qzeros = module.get("qzeros", (torch.int32,), (num_groups, num_int32_words(module.outputs, bits)))
    if version == 1:
        # Version 1 stores each zero point minus one. The ones were subtracted from whole words, so a zero point of 0
        # borrowed from its neighbour. Adding them to whole words undoes that too.
        qzeros = qzeros + _ONE_IN_EACH_FIELD[bits]

    zeros = unpack_all(lowest_first(qzeros.view(torch.uint8), bits), num_groups, module.outputs)
    symmetric = not scheme.zero and bool((zeros == 2 ** (bits - 1)).all())
    groups = read_act_order(module, "g_idx", scheme)
    scheme = with_scale_width(scheme, scales)
    return Stored(
        scheme=replace(scheme, zero=None if symmetric else "integer", shuffled=groups is not None),
        codes=lowest_first(qweight.T, bits),
        scales=scales.T,
        zeros=None if symmetric else zeros.T,
        groups=groups,
    )
