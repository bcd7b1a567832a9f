"""Reads bitsandbytes: NF4 and FP4, which have a scale for each block of the flattened matrix, and LLM.int8.

LLM.int8 finds its outliers in the activations, so its stored weights are plain int8 with a scale for each row.
"""

from typing import Annotated, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.kernels.quant.matrix import TABLES
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.encodings import FLOATS
from hocket.workers.loading.formats.stored import BitFields, Module, Stored, ceil_div

STATES = {code: f"weight.quant_state.bitsandbytes__{code}" for code in ("nf4", "fp4")}


class _State(msgspec.Struct):
    """The `quant_state` of a 4-bit matrix, which is stored as JSON in a tensor of bytes."""

    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    shape: tuple[int, int]
    nested_blocksize: Annotated[int, msgspec.Meta(gt=0, le=4096)] | None = None
    nested_offset: float | None = None


def read(module: Module, scheme: Scheme) -> Stored:
    if scheme.code == "int8":
        return _read_int8(module, scheme)
    return _read_4bit(module, scheme)


def _read_int8(module: Module, scheme: Scheme) -> Stored:
    weight = module.get("weight", (torch.int8,), (module.outputs, module.inputs))
    if module.has("weight_format") and int(module.get("weight_format", (torch.uint8,), ())):
        raise ConfigError(f"{module.name}.weight_format names a tiled layout, which is not supported. Only rows are.")
    row_absmax = module.get("SCB", FLOATS, (module.outputs,))
    codes = BitFields(words=weight.view(torch.uint8), bits=8, flip=0x80)
    return Stored(scheme=scheme, codes=codes, scales=row_absmax[:, None], gain=1 / 127)


def _read_4bit(module: Module, scheme: Scheme) -> Stored:
    state = _read_state(module, scheme)
    table = module.get("weight.quant_map", FLOATS, (16,))
    if not torch.allclose(table.float(), torch.tensor(TABLES[scheme.code]), rtol=0, atol=2e-3):
        raise ConfigError(f"{module.name}.weight.quant_map is not the table of {scheme.code}, which is not supported.")

    num_weights = module.outputs * module.inputs
    storage_dtypes = (torch.uint8, *FLOATS)  # For sharded training, the bytes may be stored as floats.
    element_size = module.get("weight", storage_dtypes).element_size()
    weight = module.get("weight", storage_dtypes, (num_weights // 2 // element_size, 1))
    packed = weight.flatten().view(torch.uint8)
    scales = _read_scales(module, state, num_blocks=num_weights // state.blocksize)
    return Stored(
        scheme=replace(scheme, group=state.blocksize, scale="fixed" if state.nested_blocksize else "32"),
        codes=BitFields(words=packed.view(module.outputs, -1), bits=4, places=(1, 0)),  # The high nibble is first.
        scales=scales.view(module.outputs, -1),
    )


def _read_state(module: Module, scheme: Scheme) -> _State:
    suffix = STATES[scheme.code]
    try:
        text = module.get(suffix, (torch.uint8,)).numpy().tobytes()
        state = msgspec.json.decode(text, type=_State)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{module.name}.{suffix} is invalid: {error}.") from None
    found = (state.quant_type, *state.shape)
    implied = (scheme.code, module.outputs, module.inputs)
    nesting_is_incomplete = (state.nested_blocksize is None) != (state.nested_offset is None)
    if found != implied or nesting_is_incomplete:
        raise ConfigError(f"{module.name}.{suffix} describes {state}, and config.json implies {implied}.")
    if module.inputs % state.blocksize:
        raise ConfigError(
            f"{module.name} has {module.inputs} inputs, so its blocks of {state.blocksize} straddle rows, "
            "which is not supported."
        )
    return state


def _read_scales(module: Module, state: _State, num_blocks: int) -> Tensor:
    if state.nested_blocksize is None or state.nested_offset is None:
        return module.get("weight.absmax", FLOATS, (num_blocks,))

    # Double quantization stores each scale as a byte that indexes a table, in blocks with scales of their own.
    codes = module.get("weight.absmax", (torch.uint8,), (num_blocks,))
    table = module.get("weight.nested_quant_map", FLOATS, (256,)).float()
    num_nested_blocks = ceil_div(num_blocks, state.nested_blocksize)
    nested_scales = module.get("weight.nested_absmax", FLOATS, (num_nested_blocks,)).float()
    scale_of_code = nested_scales.repeat_interleave(state.nested_blocksize)[:num_blocks]
    return table[codes.int()] * scale_of_code + state.nested_offset
