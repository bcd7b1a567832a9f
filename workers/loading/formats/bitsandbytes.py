"""bitsandbytes: NF4 and FP4 in blocks of the flattened matrix, and LLM.int8, whose outliers are in activations."""

from typing import Annotated, Literal

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from hocket.kernels.quant.matrix import TABLES
from hocket.runtime.errors import ConfigError
from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats.parts import FLOATS
from hocket.workers.loading.formats.stored import Fields, Module, Stored

STATES = {code: f"weight.quant_state.bitsandbytes__{code}" for code in ("nf4", "fp4")}


class _State(msgspec.Struct):
    quant_type: Literal["nf4", "fp4"]
    blocksize: Literal[32, 64, 128, 256, 512, 1024, 2048, 4096]
    shape: tuple[int, int]
    nested_blocksize: Annotated[int, msgspec.Meta(gt=0, le=4096)] | None = None
    nested_offset: float | None = None


def read(module: Module, scheme: Scheme) -> Stored:
    return _eight_bits(module, scheme) if scheme.code == "int8" else _four_bits(module, scheme)


def _eight_bits(module: Module, scheme: Scheme) -> Stored:
    codes = module.get("weight", (torch.int8,), (module.outputs, module.inputs))
    if module.has("weight_format") and int(module.get("weight_format", (torch.uint8,), ())):
        raise ConfigError(f"{module.name}.weight_format names a tiled layout, which is not supported. Only rows are.")
    largest = module.get("SCB", FLOATS, (module.outputs,))
    return Stored(scheme, Fields(codes.view(torch.uint8), 8, flip=0x80), largest[:, None], gain=1 / 127)


def _four_bits(module: Module, scheme: Scheme) -> Stored:
    state, count = _state(module, scheme), module.outputs * module.inputs
    table = module.get("weight.quant_map", FLOATS, (16,))
    if not torch.allclose(table.float(), torch.tensor(TABLES[scheme.code]), rtol=0, atol=2e-3):
        raise ConfigError(f"{module.name}.weight.quant_map is not the table of {scheme.code}, which is not supported.")
    storage = (torch.uint8, *FLOATS)  # For training, the bytes may pose as floats.
    width = module.get("weight", storage).element_size()
    codes = module.get("weight", storage, (count // 2 // width, 1)).flatten().view(torch.uint8)
    scales = _scales(module, state, count // state.blocksize).view(module.outputs, -1)
    scheme = replace(scheme, group=state.blocksize, scale="fixed" if state.nested_blocksize else "32")
    return Stored(scheme, Fields(codes.view(module.outputs, -1), 4, (1, 0)), scales)


def _state(module: Module, scheme: Scheme) -> _State:
    suffix = STATES[scheme.code]
    try:
        state = msgspec.json.decode(module.get(suffix, (torch.uint8,)).numpy().tobytes(), type=_State)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise ConfigError(f"{module.name}.{suffix} is invalid: {error}.") from None
    found, implied = (state.quant_type, *state.shape), (scheme.code, module.outputs, module.inputs)
    if found != implied or (state.nested_blocksize is None) != (state.nested_offset is None):
        raise ConfigError(f"{module.name}.{suffix} describes {state}, and config.json implies {implied}.")
    if module.inputs % state.blocksize:
        raise ConfigError(
            f"{module.name} has {module.inputs} inputs, so its blocks of {state.blocksize} straddle rows, "
            "which is not supported."
        )
    return state


def _scales(module: Module, state: _State, blocks: int) -> Tensor:
    """Double quantization stores them as bytes that index a table, in blocks with scales of their own."""
    if state.nested_blocksize is None or state.nested_offset is None:
        return module.get("weight.absmax", FLOATS, (blocks,))
    codes = module.get("weight.absmax", (torch.uint8,), (blocks,))
    table = module.get("weight.nested_quant_map", FLOATS, (256,)).float()
    outer = module.get("weight.nested_absmax", FLOATS, (-(-blocks // state.nested_blocksize),)).float()
    return table[codes.int()] * outer.repeat_interleave(state.nested_blocksize)[:blocks] + state.nested_offset
