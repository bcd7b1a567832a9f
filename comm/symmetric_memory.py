"""Maps the memory of a group's GPUs into each other, and checks the all-reduce over it against NCCL's."""

import ctypes

import torch

from hocket.comm.all_reduce import all_reduce, one_shot_all_reduce, two_shot_all_reduce
from hocket.comm.process_group import Group
from hocket.kernels.all_reduce import open_symmetric_buffer, symmetric_buffer_bytes
from hocket.kernels.device.precompile import compile_variants, missing_variants
from hocket.kernels.norm import Norm, rms_norm

CHECK_SECONDS = 10
_NATIVE_ATOMICS = 3  # CUdevice_P2PAttribute


def map_peers(
    group: Group, max_tokens: int, hidden_size: int, dtype: torch.dtype, device: torch.device, seconds: float
) -> str | None:
    """Gives the group a symmetric buffer, in which a rank waits up to `seconds` for another.

    If the group cannot have one, every rank returns the reason.
    """
    # This is slow to import, and a single rank does not need it.
    from torch.distributed import _symmetric_memory as symmetric_memory

    def on_any_rank(condition: bool) -> bool:
        return bool(group.all_reduce(torch.tensor([condition], dtype=torch.int32, device=device)))

    gpu_indices = group.gather_columns(torch.tensor([[device.index]], device=device))[0].tolist()
    if on_any_rank(not all(has_atomics(device.index, other) for other in gpu_indices)):
        return "the links between the GPUs have no atomics, as NVLink does"

    # A rank that failed alone would leave the others waiting in the next collective, so they agree after each step.
    failure = None
    try:
        size = symmetric_buffer_bytes(group.size, max_tokens, hidden_size, dtype)
        memory = symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()
    except RuntimeError as error:
        failure = str(error)
    if not on_any_rank(bool(failure)):
        try:
            addresses = symmetric_memory.rendezvous(memory, group.handle).buffer_ptrs
        except RuntimeError as error:
            failure = str(error)
    if on_any_rank(bool(failure)):
        first_line = (failure or "on another rank").splitlines()[0]
        return f"the GPUs cannot map each other's memory ({first_line})"

    buffer = open_symmetric_buffer(memory, addresses, group.rank, max_tokens, hidden_size, dtype, seconds)
    group.symmetric_buffer = buffer._replace(patience=CHECK_SECONDS * 1000)
    if on_any_rank(not agrees_with_the_library(group)):
        group.symmetric_buffer = None
        return "sums over the GPUs' shared memory differ from NCCL's, or never arrive"
    group.symmetric_buffer = buffer
    return None


def has_atomics(gpu: int, other: int) -> bool:
    """Without atomics between two GPUs, a count of arrivals can lose one now and then, which no check would show."""
    if gpu == other:
        return True
    answer = ctypes.c_int()
    failed = ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, gpu, other)
    return not failed and bool(answer.value)


def agrees_with_the_library(group: Group) -> bool:
    """Compares the fused all-reduces with NCCL's on small integers, whose sums are exact in any order.

    The buffer has two sides, which calls use in turn. The order of the calls makes each kernel use both.
    """
    buffer = group.symmetric_buffer
    assert buffer
    like = buffer.inbox[0, 0]
    fused = (one_shot_all_reduce, two_shot_all_reduce)
    norm = Norm(torch.ones_like(like[0]), 1.0)
    generator = torch.Generator(like.device).manual_seed(group.rank)
    zeros = torch.zeros_like(like)

    # The kernels are compiled first, so that no rank's wait runs out while another compiles.
    variants = missing_variants(lambda: [reduction(zeros, group, rms_norm)(zeros, norm, None) for reduction in fused])
    compile_variants(variants, like.device, lambda done, total: None)

    agreed = True
    for reduction in (*fused, *reversed(fused), *fused):
        partial = torch.empty_like(like).random_(-3, 4, generator=generator)
        expected_residual = zeros.clone()
        residual = zeros.clone()
        # NCCL's sum also lines the ranks up.
        expected = all_reduce(partial.clone(), group, rms_norm)(expected_residual, norm, None)
        normalized = reduction(partial, group, rms_norm)(residual, norm, None)
        agreed &= torch.equal(residual, expected_residual) and torch.allclose(normalized, expected, rtol=0.01)
    return agreed and not buffer.stalled
