"""Qwen3-8B's MLP in each layout of quantized weights, with its norm, gate and residual, as the engine runs it."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from hocket.kernels.device.precompile import compile_variants, missing_variants
from hocket.kernels.gemm.linear import Linear, cublas_eight_bit_gemm, eight_bit_gemm, gemv, skinny_gemm
from hocket.kernels.norm import Norm
from hocket.kernels.quant.matrix import Weight, takes_eight_bits
from hocket.kernels.registry import KERNELS
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.model.quantization.schemes import AT_LOAD, Scheme
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes
from hocket.runtime.planning.kernel_choice import for_packed_weights
from hocket.workers.loading.packing import pack
from hocket.workers.loading.quantizers import quantize

HIDDEN, INNER, LAYERS = 4096, 12288, 12
FORMATS: dict[str, Scheme | None] = {
    "bfloat16": None,
    **AT_LOAD,
    "FP8 in blocks": Scheme("fp8", 128, 128, "32", activations=True),
    "W8A16": Scheme("int8"),
    "W4A16": Scheme("int4", 128),
    "MLX affine 4": Scheme("int4", 64, zero="float"),
    "MXFP4": Scheme("e2m1", 32, scale="e8m0"),
    "NF4": Scheme("nf4", 64, scale="fixed"),
    "FP4": Scheme("fp4", 64, scale="fixed"),
}


def _weights(scheme: Scheme | None, rows: int, inputs: int) -> list[Weight]:
    dense, cuts = random_tensor(rows, inputs, scale=0.002), (range(rows), range(inputs))
    weight = pack(quantize(dense, scheme, dense.dtype), *cuts, DEVICE, dense.dtype) if scheme else dense
    return [copy.deepcopy(weight) for _ in range(LAYERS)]


def _runs(
    ups: list[Weight], downs: list[Weight], eight_bits: bool, heavy: Callable[..., torch.Tensor] | None
) -> dict[str, Callable[[], object]]:
    norm, inner = Norm(random_tensor(HIDDEN), 1e-6), random_tensor(1, INNER)
    one, few, many = (random_tensor(tokens, HIDDEN) for tokens in (1, 16, 4096))

    def mlps(x: torch.Tensor, kernel: Callable[..., torch.Tensor]) -> None:
        early, late = (None, "silu") if eight_bits else ("silu", None)
        for up, down in zip(ups, downs, strict=True):
            kernel(kernel(x, Linear(up, gate=early), norm), Linear(down), late, x)

    if heavy:
        return {"MLP, 4096 tokens": functools.partial(mlps, many, heavy)}
    return {
        "gate and up, 1 token": lambda: [gemv(one, Linear(up, gate="silu"), norm) for up in ups],
        "down, 1 token": lambda: [gemv(inner, Linear(down), None, one) for down in downs],
        "MLP, 16 tokens": functools.partial(mlps, few, eight_bit_gemm if eight_bits else skinny_gemm),
    }


def measure_formats(hardware: Hardware) -> Iterator[Figure]:
    """Products of many tokens come last, because the card lowers its clock for a while after them."""
    torch.manual_seed(0)
    for heavy, (name, scheme) in itertools.product((False, True), FORMATS.items()):
        ups, downs = _weights(scheme, 2 * INNER, HIDDEN), _weights(scheme, HIDDEN, INNER)
        eight_bits = takes_eight_bits(ups[0]) and bool(scheme and scheme.code in eight_bit_codes(hardware, "auto"))
        last = for_packed_weights(hardware, scheme, "bfloat16")["packed"][-1].kernel
        many = cublas_eight_bit_gemm if eight_bits else KERNELS[last]
        cases = functools.partial(_runs, ups, downs, eight_bits, many if heavy else None)
        read = {"gate and up, 1 token": ups[0], "down, 1 token": downs[0]}
        variants = [variant for run in cases().values() for variant in missing_variants(run)]
        compile_variants(list(dict.fromkeys(variants)), DEVICE, lambda done, total: None)
        for workload, run in cases().items():  # on fresh inputs
            seconds = seconds_of(run) / LAYERS
            if workload in read:
                limit = hardware.bandwidth and hardware.bandwidth / 1e12
                yield Figure(name, workload, read[workload].nbytes / seconds / 1e12, "TB/s", limit)
            else:
                yield Figure(name, workload, seconds * 1e6, "µs")
