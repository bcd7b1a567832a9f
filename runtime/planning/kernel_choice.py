"""Which kernel runs in each role, for steps of each size, and why.

Each kind of model and of layer names its own kernels. This file adds the matrix products, which all of them use. Those
roles and kernels are listed in workers/kernel_table.py, and a test holds the names here to that table.
"""

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.model.specs.protocols import KernelChoice, KernelChoices
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes, is_eight_bit

# By compute capability, the most tokens for which our own GEMM was faster than cuBLAS. The first was measured inside
# whole steps, and the other two on the kernels alone.
_MEASURED_SKINNY_TOKENS = {90: 64}
_MEASURED_PACKED_TOKENS = {90: 512}
_MEASURED_EIGHT_BIT_TOKENS = {90: 64}

_GEMV = KernelChoice("gemv", "only streams the weights, with the norm and residual fused", most_tokens=1)

# The torch reference of a kernel is named `<kernel>_torch`, except for these.
_REFERENCE_NAMES = {"skinny_gemm": "linear", "cublas_gemm": "linear", "experts_grouped": "experts"}
_ON_A_CPU = "a CPU runs the torch references"


def choose_kernels(
    shape: ModelShape,
    hardware: Hardware,
    dtype: str,
    all_to_all: bool,
    activations: str,
    more: KernelChoices | None = None,
) -> KernelChoices:
    """`all_to_all` is whether tokens travel between dp ranks, and `activations` is --quantize-activations.

    `more` has the roles that a drafter calls beside those of its layers.
    """
    choices = shape.kind.kernels(shape, all_to_all) | (more or {})
    choices["dense"] = for_dense_weights(hardware.capability, dtype)
    if shape.logits:
        choices["head"] = choices["dense"]
    if shape.quantization:
        choices |= for_packed_weights(hardware, shape.quantization.usual, dtype)
        codes = eight_bit_codes(hardware, activations)
        if any(is_eight_bit(scheme, codes) for scheme in shape.quantization.schemes):
            choices |= for_eight_bits(choices, hardware, always=activations == "on")
    return for_device(choices, hardware)


def for_device(choices: KernelChoices, hardware: Hardware) -> KernelChoices:
    """A GPU runs these kernels, and a CPU their torch references."""
    if hardware.kind == "cpu":
        return {role: [_torch_reference(role_choices[-1])] for role, role_choices in choices.items()}
    return choices


def choose_page_copy(hardware: Hardware) -> KernelChoice:
    choice = KernelChoice("copy_pages", "a few programs read and write pinned memory, beside the step")
    return _torch_reference(choice) if hardware.kind == "cpu" else choice


def for_dense_weights(capability: int, dtype: str) -> list[KernelChoice]:
    measured = _MEASURED_SKINNY_TOKENS.get(capability) if dtype != "float32" else None
    return [
        _GEMV,
        _skinny_gemm("still bound by reading weights", measured, unmeasured=32),
        KernelChoice("cublas_gemm", "bound by arithmetic"),
    ]


def for_packed_weights(hardware: Hardware, usual: Scheme | None, dtype: str) -> KernelChoices:
    """For weights that stay quantized while activations keep the model's dtype. Most of them have `usual`."""
    unpacks = "unpacks in registers, on the way to the tensor cores"
    cublas = KernelChoice("cublas_gemm", "bound by arithmetic, which repays unpacking each weight first")
    is_hopper = hardware.capability == 90 and dtype != "float32"
    if is_hopper and usual and usual.code in ("int4", "e2m1") and usual.group % 32 == 0:
        streams = (
            "some warps unpack while others have the tensor cores; "
            "a matrix in another format runs skinny_gemm up to 512 tokens, then cublas_gemm"
        )
        batched = [KernelChoice("skinny_gemm", unpacks, most_tokens=32, source="measured")]
        if usual.group % 128 == 0:
            batched += [KernelChoice("streamed_gemm", streams)]
        else:
            batched += [KernelChoice("streamed_gemm", streams, most_tokens=1024), cublas]
    else:
        batched = [_skinny_gemm(unpacks, _MEASURED_PACKED_TOKENS.get(hardware.capability), unmeasured=128), cublas]
    return {
        "packed": [_GEMV, *batched],
        "packed_head": [_GEMV, KernelChoice("skinny_gemm", unpacks)],
        "gate": [KernelChoice("gated", "for an MLP whose gate and up are held in different ways")],
    }


def for_eight_bits(choices: KernelChoices, hardware: Hardware, always: bool) -> KernelChoices:
    """The roles that change with 8-bit activations. The GEMVs gain nothing from them, and stay unless `always`."""
    reason = "rounds activations to 8 bits, for twice the rate on tensor cores"
    gemms = [KernelChoice("eight_bit_gemm", reason)]
    if measured := _MEASURED_EIGHT_BIT_TOKENS.get(hardware.capability):
        cublas_reason = "bound by arithmetic; int8, and scales that cuBLAS cannot take, still run eight_bit_gemm"
        gemms = [
            KernelChoice("eight_bit_gemm", reason, most_tokens=measured, source="measured"),
            KernelChoice("cublas_eight_bit_gemm", cublas_reason),
        ]
    changed = {"eight_bit": gemms if always else [_GEMV, *gemms]}
    if "experts" in choices:
        experts_gemv = [] if always else choices["experts"][:1]
        changed["experts"] = [*experts_gemv, KernelChoice("eight_bit_experts", reason)]
    if "routed_experts" in choices:
        changed["routed_experts"] = [KernelChoice("eight_bit_routes", reason)]
    return changed


def _skinny_gemm(reason: str, measured: int | None, unmeasured: int) -> KernelChoice:
    if measured:
        return KernelChoice("skinny_gemm", reason, most_tokens=measured, source="measured")
    return KernelChoice("skinny_gemm", reason, most_tokens=unmeasured)


def _torch_reference(choice: KernelChoice) -> KernelChoice:
    name = _REFERENCE_NAMES.get(choice.kernel, choice.kernel)
    return KernelChoice(f"{name}_torch", _ON_A_CPU)
