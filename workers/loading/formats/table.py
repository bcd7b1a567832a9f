"""The reader of each stored format."""

from collections.abc import Callable
from functools import partial

import torch

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.workers.loading.formats import awq, bitsandbytes, compressed_tensors, fp8, gptq, mlx, modelopt
from hocket.workers.loading.formats.encodings import FLOATS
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
# The engine computes the scales of activations and of the KV cache as it runs, so it ignores stored ones.
_ACTIVATION_SCALES = (
    "input_scale", "input_zero_point", "input_global_scale", "input_scale_ub", "act_scale", "activation_scale",
    "output_scale", "output_zero_point",
)  # fmt: skip
CACHE_SCALES = (
    "q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "output_scale",
    "q_zero_point", "k_zero_point", "v_zero_point", "k_bias", "v_bias",
)  # fmt: skip
_UNQUANTIZED_DTYPES = (*FLOATS, torch.float64)
_QUANTIZED_DTYPES = (torch.float8_e4m3fn, torch.int8, torch.uint8, torch.uint32)
_QUANTIZED_SUFFIXES = ("qweight", "weight_packed", *bitsandbytes.STATES.values())


def read(module: Module, scheme: Scheme) -> Stored | None:
    """Reads a module in the scheme's format. Returns None if the checkpoint left this module unquantized."""
    module.skip(*_ACTIVATION_SCALES)
    if _is_unquantized(module):
        return None
    return READERS[scheme.reader](module, scheme)


def _is_unquantized(module: Module) -> bool:
    if any(module.has(suffix) for suffix in _QUANTIZED_SUFFIXES) or not module.has("weight"):
        return False
    weight = module.get("weight", _UNQUANTIZED_DTYPES + _QUANTIZED_DTYPES)
    return weight.dtype in _UNQUANTIZED_DTYPES
