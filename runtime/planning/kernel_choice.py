"""Which kernel runs in each role, for steps of each size, and why."""

from typing import Literal

from msgspec import Struct

from hocket.runtime.model.quantization.schemes import Scheme
from hocket.runtime.model.shape import ModelShape
from hocket.runtime.planning.hardware import Hardware, eight_bit_codes, is_eight_bit


class KernelChoice(Struct, frozen=True):
    kernel: str
    reason: str
    most_tokens: int | None = None
    source: Literal["rule", "measured"] = "rule"


# By capability: the most tokens for which the skinny GEMM was faster than cuBLAS, inside a whole step.
_MEASURED_SKINNY_TOKENS = {90: 64}
# The same from kernels timed alone: where cuBLAS needs the weights unpacked first, and in 8 bits.
_MEASURED_PACKED_TOKENS = {90: 512}
_MEASURED_EIGHT_BIT_TOKENS = {90: 64}
_ALWAYS = {
    "embed": ("embed", "reads ids that are already on the device"),
    "norm": ("rms_norm", "adds the residual in the same pass"),
    "sample": ("sample", "filters and draws without sorting"),
}
_ATTENTION = {
    "rope": ("rope_and_store", "head norms, rotation and the cache write in one pass"),
    "decode_attention": ("decode_attention", "splits contexts over the GPU; one KV read for a query group"),
    "prefill_attention": ("prefill_attention", "tiles of queries, straight over the pages"),
}
_LATENT = {"latent_attention": ("latent_attention", "reads each cached vector once for all heads")}
_DELTA = {"delta_net": ("delta_net", "prompts in chunks on tensor cores; one pass over the state for a token")}
_ENCODING = {"varlen_attention": ("varlen_attention", "texts lie end to end, without padding")}
_LAYER_NORM = {"layer_norm": ("layer_norm", "adds the residual in the same pass")}
_UNGATED = {"activated_linear": ("activated_linear", "has the bias and the activation as its epilogue")}
_SPANS = {
    "store": ("store_tokens", "caches keys and values as they are"),
    "span_attention": ("span_attention", "reads the prompt's places in the pages, or the answer's"),
}
_GATED = {"sigmoid_gate": ("sigmoid_gated", "scales a block's results in place")}
_EXCHANGE = {
    "dispatch": ("dispatch", "routes, and packs a token once for each lane that has any of its experts"),
    "routed_experts": ("follow_grouped_routes", "reads each expert once for the tokens of all lanes"),
    "combine": ("combine", "sums what the lanes return, in a fixed order"),
}
_TWINS = {"skinny_gemm": "linear", "cublas_gemm": "linear", "experts_grouped": "experts"}
_ON_A_CPU = "a CPU runs the torch twins"
_GEMV = KernelChoice("gemv", "only streams the weights, with the norm and residual fused", 1)


def choose_kernels(
    shape: ModelShape, hardware: Hardware, dtype: str, exchange: bool, activations: str
) -> dict[str, list[KernelChoice]]:
    """For a step, each role runs the first of its choices that admits that many tokens."""
    shared, local_experts = shape.experts and shape.experts.shared, None if exchange else shape.experts
    fixed = _ALWAYS | (_LATENT if shape.latent else _ATTENTION) | (_DELTA if shape.delta else {})
    if shape.encoder:
        fixed = _ALWAYS | _ENCODING | _SPANS | ({} if shape.encoder.gated else _UNGATED)
    if shape.pooler:
        fixed = _ENCODING | _LAYER_NORM | _UNGATED
    fixed |= (_GATED if shape.gated_attention or (shared and shared.gated) else {}) | (_EXCHANGE if exchange else {})
    linear = for_dense_weights(hardware.capability, dtype)
    choices = {role: [KernelChoice(*choice)] for role, choice in fixed.items()}
    choices |= {"dense": linear} if shape.pooler else {"dense": linear, "head": linear}
    if local_experts:
        unshared = min(4, max(1, local_experts.count // (4 * local_experts.top_k)))
        choices["experts"] = [
            KernelChoice("experts_gemv", "tokens seldom share an expert, so nothing is sorted", unshared),
            KernelChoice("experts_grouped", "reads each expert once for all its tokens"),
        ]
    if shape.quantization:
        choices |= for_packed_weights(hardware, shape.quantization.usual, dtype)
        schemes = shape.quantization.usual, *(scheme for scheme, _ in shape.quantization.unusual)
        codes = eight_bit_codes(hardware, activations)
        if any(is_eight_bit(scheme, codes) for scheme in schemes):
            choices |= for_eight_bits(choices, hardware, activations == "on")
    if hardware.kind == "cpu":
        twins = {role: _TWINS.get(each[-1].kernel, each[-1].kernel) for role, each in choices.items()}
        return {role: [KernelChoice(f"{name}_torch", _ON_A_CPU)] for role, name in twins.items()}
    return choices


def choose_page_copy(hardware: Hardware) -> KernelChoice:
    if hardware.kind == "cpu":
        return KernelChoice("copy_pages_torch", _ON_A_CPU)
    return KernelChoice("copy_pages", "a few programs read and write pinned memory, beside the step")


def for_dense_weights(capability: int, dtype: str) -> list[KernelChoice]:
    measured = _MEASURED_SKINNY_TOKENS.get(capability) if dtype != "float32" else None
    return [
        _GEMV,
        KernelChoice(
            "skinny_gemm", "still bound by reading weights", measured or 32, "measured" if measured else "rule"
        ),
        KernelChoice("cublas_gemm", "bound by arithmetic"),
    ]


def for_packed_weights(hardware: Hardware, usual: Scheme | None, dtype: str) -> dict[str, list[KernelChoice]]:
    """Weights that stay quantized while activations keep the model's dtype."""
    measured = _MEASURED_PACKED_TOKENS.get(hardware.capability)
    tiles = "skinny_gemm", "unpacks in registers, on the way to the tensor cores"
    more = [
        KernelChoice(*tiles, measured or 128, "measured" if measured else "rule"),
        KernelChoice("cublas_gemm", "bound by arithmetic, which repays unpacking each weight first"),
    ]
    hopper = hardware.capability == 90 and dtype != "float32"
    if hopper and usual and usual.code in ("int4", "e2m1") and usual.group % 32 == 0:
        streamed = "streamed_gemm", "some warps unpack while others have the tensor cores"
        many = [KernelChoice(*streamed)] if usual.group % 128 == 0 else [KernelChoice(*streamed, 1024), more[-1]]
        more = [KernelChoice(*tiles, 32, "measured"), *many]
    return {
        "packed": [_GEMV, *more],
        "packed_head": [_GEMV, KernelChoice(*tiles)],
        "gate": [KernelChoice("gated", "for an MLP whose gate and up are held in different ways")],
    }


def for_eight_bits(
    choices: dict[str, list[KernelChoice]], hardware: Hardware, always: bool
) -> dict[str, list[KernelChoice]]:
    """The GEMVs have nothing to gain from 8-bit activations."""
    reason = "rounds activations to 8 bits, for twice the rate on tensor cores"
    dense = [KernelChoice("eight_bit_gemm", reason)]
    if measured := _MEASURED_EIGHT_BIT_TOKENS.get(hardware.capability):
        large = KernelChoice("cublas_eight_bit_gemm", "bound by arithmetic")
        dense = [KernelChoice("eight_bit_gemm", reason, measured, "measured"), large]
    eight_bit = {"eight_bit": dense if always else [_GEMV, *dense]}
    if "experts" in choices:
        eight_bit["experts"] = [*([] if always else choices["experts"][:1]), KernelChoice("eight_bit_experts", reason)]
    if "routed_experts" in choices:
        eight_bit["routed_experts"] = [KernelChoice("eight_bit_routes", reason)]
    return eight_bit
