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
    group: Group, tokens: int, hidden: int, dtype: torch.dtype, device: torch.device, seconds: float
) -> str | None:
    """Gives the group a mailbox whose waits last up to `seconds`; or says, on every rank, why it cannot have one."""
    from torch.distributed import _symmetric_memory as symmetric_memory  # slow to import, and one rank needs none

    def anywhere(trouble: object) -> bool:
        return bool(group.all_reduce(torch.tensor([bool(trouble)], dtype=torch.int32, device=device)))

    indices = group.gather_columns(torch.tensor([[device.index]], device=device))[0].tolist()
    if anywhere(not all(has_atomics(device.index, other) for other in indices)):
        return "the links between the GPUs have no atomics, as NVLink does"

    # A rank that failed alone would leave the others waiting in the next collective, so they agree after each step.
    trouble = None
    try:
        size = symmetric_buffer_bytes(group.size, tokens, hidden, dtype)
        memory = symmetric_memory.empty(size, dtype=torch.uint8, device=device).zero_()
    except RuntimeError as error:
        trouble = str(error)
    if not anywhere(trouble):
        try:
            addresses = symmetric_memory.rendezvous(memory, group.handle).buffer_ptrs
        except RuntimeError as error:
            trouble = str(error)
    if anywhere(trouble):
        return f"the GPUs cannot map each other's memory ({(trouble or 'on another rank').splitlines()[0]})"

    box = open_symmetric_buffer(memory, addresses, group.rank, tokens, hidden, dtype, seconds)
    group.symmetric_buffer = box._replace(patience=CHECK_SECONDS * 1000)
    agreed = not anywhere(not agrees_with_the_library(group))
    group.symmetric_buffer = box if agreed else None
    return None if agreed else "sums over the GPUs' shared memory differ from NCCL's, or never arrive"


def has_atomics(gpu: int, other: int) -> bool:
    """Without them a count of arrivals can lose one now and then, which no short check would show."""
    if gpu == other:
        return True
    answer = ctypes.c_int()
    failed = ctypes.CDLL("libcuda.so.1").cuDeviceGetP2PAttribute(ctypes.byref(answer), _NATIVE_ATOMICS, gpu, other)
    return not failed and bool(answer.value)


def agrees_with_the_library(group: Group) -> bool:
    """On small integers, whose sums are exact in any order. Each way runs twice, for both sides of the mailbox."""
    box = group.symmetric_buffer
    assert box
    like, ways = box.inbox[0, 0], (one_shot_all_reduce, two_shot_all_reduce)
    norm, generator = Norm(torch.ones_like(like[0]), 1.0), torch.Generator(like.device).manual_seed(group.rank)
    scratch = torch.zeros_like(like)
    variants = missing_variants(lambda: [way(scratch, group, rms_norm)(scratch, norm, None) for way in ways])
    compile_variants(variants, like.device, lambda done, total: None)
    agreed = True
    for way in (*ways, *reversed(ways), *ways):
        part = torch.empty_like(like).random_(-3, 4, generator=generator)
        expected, got = scratch.clone(), scratch.clone()
        wanted = all_reduce(part.clone(), group, rms_norm)(expected, norm, None)  # also lines the ranks up
        normalized = way(part, group, rms_norm)(got, norm, None)
        agreed &= torch.equal(got, expected) and torch.allclose(normalized, wanted, rtol=0.01)
    return agreed and not box.stalled
