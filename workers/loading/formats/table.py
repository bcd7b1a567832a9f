"""The reader of each stored format."""

from collections.abc import Callable
from functools import partial

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, modelopt
from hocket.workers.loading.formats.parts import FLOATS
from hocket.workers.loading.formats.stored import Module, Stored

READERS: dict[str, Callable[[Module, Scheme], Stored]] = {
    "awq": awq.read,
    "bitsandbytes": bitsandbytes.read,
    "compressed-tensors": compressed_tensors.read,
    "fp8": fp8.read,
    "gptq": partial(gptq.read, version=1),
    "gptq-v2": partial(gptq.read, version=2),
    "mlx": mlx.read,
    "modelopt": modelopt.read,
}
# The engine measures activations as it runs, and has its own way with the cache.
_UNUSED = (
    *("input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "act_scale", "activation_scale"),
    *("output_scale", "output_zero_point"),
)
CACHE_SCALES = (
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "output_scale"),
    *("q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias"),
)
_PLAIN = (*FLOATS, torch.float64)
_CODES = (torch.float8_e4m3fn, torch.int8, torch.uint8, torch.uint32)
_PACKED = ("qweight", "weight_packed", *bitsandbytes.STATES.values())


def read(module: Module, scheme: Scheme) -> Stored | None:
    """None if the module was left unquantized."""
    module.skip(*_UNUSED)
    packed = any(map(module.has, _PACKED))
    if not packed and module.has("weight") and module.get("weight", _PLAIN + _CODES).dtype in _PLAIN:
        return None
    return READERS[scheme.reader](module, scheme)
