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
from hocket.launch.bench.kernels.graph_timing import DEVICE, random_tensor, seconds_of
from hocket.launch.bench.report.report import Figure
from hocket.runtime.model.quantization.schemes import AT_LOAD, Scheme
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes
from hocket.runtime.planning.kernel_choice import for_packed_weights
from hocket.workers.kernel_table import KERNELS
from hocket.workers.loading.packing import pack
from hocket.workers.loading.quantizers import quantize

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 12288
NUM_LAYERS = 12  # Each layer has its own copy of the weights, so that none is served from L2.
GATE_UP_GEMV = "gate and up, 1 token"
DOWN_GEMV = "down, 1 token"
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


def _layer_weights(scheme: Scheme | None, outputs: int, inputs: int) -> list[Weight]:
    dense = random_tensor(outputs, inputs, scale=0.002)
    weight: Weight = dense
    if scheme:
        weight = pack(quantize(dense, scheme, dense.dtype), range(outputs), range(inputs), DEVICE, dense.dtype)
    return [copy.deepcopy(weight) for _ in range(NUM_LAYERS)]


def _workloads(
    gate_ups: list[Weight], downs: list[Weight], is_w8a8: bool, prefill_kernel: Callable[..., torch.Tensor] | None
) -> dict[str, Callable[[], object]]:
    """Returns the prefill workload if a kernel is given for it, and otherwise the decode workloads."""
    norm = Norm(random_tensor(HIDDEN_SIZE), 1e-6)
    intermediate = random_tensor(1, INTERMEDIATE_SIZE)
    one_token = random_tensor(1, HIDDEN_SIZE)
    decode_batch = random_tensor(16, HIDDEN_SIZE)
    prefill_batch = random_tensor(4096, HIDDEN_SIZE)

    def run_mlps(x: torch.Tensor, kernel: Callable[..., torch.Tensor]) -> None:
        # The gate is the first GEMM's epilogue. With W8A8 it is the second's prologue, which also quantizes.
        epilogue_gate = None if is_w8a8 else "silu"
        prologue_gate = "silu" if is_w8a8 else None
        for gate_up, down in zip(gate_ups, downs, strict=True):
            kernel(kernel(x, Linear(gate_up, gate=epilogue_gate), norm), Linear(down), prologue_gate, x)

    if prefill_kernel:
        return {"MLP, 4096 tokens": functools.partial(run_mlps, prefill_batch, prefill_kernel)}
    return {
        GATE_UP_GEMV: lambda: [gemv(one_token, Linear(gate_up, gate="silu"), norm) for gate_up in gate_ups],
        DOWN_GEMV: lambda: [gemv(intermediate, Linear(down), None, one_token) for down in downs],
        "MLP, 16 tokens": functools.partial(run_mlps, decode_batch, eight_bit_gemm if is_w8a8 else skinny_gemm),
    }


def measure_formats(hardware: Hardware) -> Iterator[Figure]:
    torch.manual_seed(0)
    bandwidth_limit = hardware.bandwidth and hardware.bandwidth / 1e12
    # All prefills come last, because the GPU lowers its clock for a while after them.
    for is_prefill, (name, scheme) in itertools.product((False, True), FORMATS.items()):
        gate_ups = _layer_weights(scheme, outputs=2 * INTERMEDIATE_SIZE, inputs=HIDDEN_SIZE)
        downs = _layer_weights(scheme, outputs=HIDDEN_SIZE, inputs=INTERMEDIATE_SIZE)
        gpu_has_w8a8 = bool(scheme and scheme.code in eight_bit_codes(hardware, "auto"))
        is_w8a8 = takes_eight_bits(gate_ups[0]) and gpu_has_w8a8
        kernel_for_long_steps = for_packed_weights(hardware, scheme, "bfloat16")["packed"][-1].kernel
        prefill_kernel = cublas_eight_bit_gemm if is_w8a8 else KERNELS["packed"][kernel_for_long_steps]
        make_workloads = functools.partial(_workloads, gate_ups, downs, is_w8a8, prefill_kernel if is_prefill else None)

        variants = [variant for run in make_workloads().values() for variant in missing_variants(run)]
        compile_variants(list(dict.fromkeys(variants)), DEVICE, lambda done, total: None)

        gemv_bytes = {GATE_UP_GEMV: gate_ups[0].nbytes, DOWN_GEMV: downs[0].nbytes}
        # The workloads are made again, so that they are timed on fresh inputs.
        for workload, run in make_workloads().items():
            seconds = seconds_of(run) / NUM_LAYERS
            if workload in gemv_bytes:
                bandwidth = gemv_bytes[workload] / seconds / 1e12
                yield Figure(subject=name, workload=workload, value=bandwidth, unit="TB/s", limit=bandwidth_limit)
            else:
                yield Figure(subject=name, workload=workload, value=seconds * 1e6, unit="µs")
