"""Virtual ranks: mailboxes on one device, whose kernels this process launches."""

import random

import pytest
import torch

from hocket.comm.process_group import Group
from hocket.comm.symmetric_memory import agrees_with_the_library
from hocket.kernels.all_reduce import (
    all_reduce_torch,
    finish,
    open_symmetric_buffer,
    publish,
    relay,
    symmetric_buffer_bytes,
)
from hocket.kernels.norm import Norm
from hocket.kernels.quant.activations import room_to_round
from support.packed import EIGHT_BITS, assert_rounded, random_packed
from support.tensors import DEVICE, assert_close, every_dtype, exact, on_gpu, randn


def mailboxes(ranks, tokens, hidden, dtype, seconds=20):
    size = symmetric_buffer_bytes(ranks, tokens, hidden, dtype)
    memories = [torch.zeros(size, dtype=torch.uint8, device=DEVICE) for _ in range(ranks)]
    addresses = [memory.data_ptr() for memory in memories]
    boxes = [
        open_symmetric_buffer(mine, addresses, rank, tokens, hidden, dtype, seconds)
        for rank, mine in enumerate(memories)
    ]
    for box in boxes:
        box.inbox.fill_(torch.nan)
    return boxes


def in_turn(boxes, parts, residuals, norm, two_shot):
    for box, part in zip(boxes, parts, strict=True):
        publish(part, box, two_shot)
    for box in boxes if two_shot else ():
        relay(len(parts[0]), box)
    return [finish(x, norm, box, two_shot) for box, x in zip(boxes, residuals, strict=True)]


@every_dtype
@pytest.mark.parametrize(("ranks", "most", "hidden"), [(2, 5, 72), (3, 5, 64), on_gpu(8, 256, 4096)])
def test_rounds_of_any_size_and_kind_match_the_reference_with_the_same_bits_on_every_rank(ranks, most, hidden, dtype):
    boxes, norm = mailboxes(ranks, most, hidden, dtype), Norm(randn(hidden, dtype=dtype), 1e-5)
    for tokens, two_shot in [(most, False), (1, True), (most, True), (2, False), (3, False), (most, True)]:
        parts, x = [randn(tokens, hidden, dtype=dtype) for _ in boxes], randn(tokens, hidden, dtype=dtype)
        residuals, summed = [x.clone() for _ in boxes], exact(x)
        outs = in_turn(boxes, parts, residuals, norm, two_shot)
        assert_close(outs[0], all_reduce_torch(summed, exact(norm), parts), dtype)
        assert_close(residuals[0], summed, dtype)
        assert all(torch.equal(each[0], other) for each in (outs, residuals) for other in each)
    assert not any(box.stalled for box in boxes)


@pytest.mark.parametrize("name", EIGHT_BITS)
def test_a_sum_is_rounded_to_8_bits_on_the_way(name):
    boxes, (x, *parts) = mailboxes(2, 3, 200, torch.float32), randn(3, 3, 200, dtype=torch.float32).unbind()
    x, parts = x.clone(), [part.clone() for part in parts]
    norm, rounded = Norm(randn(200, dtype=x.dtype), 1e-5), room_to_round(3, random_packed(name, 8, 200, x.dtype))
    expected = all_reduce_torch(x.clone(), norm, parts)
    for box, part in zip(boxes, parts, strict=True):
        publish(part, box, two_shot=False)
    assert_close(finish(x, norm, boxes[0], False, rounded), expected, torch.float32)
    assert_rounded(rounded, expected)


@pytest.mark.parametrize("two_shot", [False, True])
def test_a_wait_for_a_rank_that_never_publishes_ends_and_is_flagged(two_shot):
    box, _ = mailboxes(2, 4, 64, torch.float32, seconds=0.05)
    x = randn(4, 64, dtype=torch.float32)
    publish(x, box, two_shot)
    if two_shot:
        relay(4, box)
    finish(x, Norm(x[0].clone(), 1e-5), box, two_shot).cpu()
    assert box.stalled


def test_the_self_check_passes_a_sound_mailbox_and_fails_one_whose_parts_land_elsewhere():
    group, ((box,), (other,)) = Group(), (mailboxes(1, 4, 64, torch.float32, seconds=0.05) for _ in range(2))
    group.symmetric_buffer = box
    assert agrees_with_the_library(group)
    box.distances.fill_(other.inbox.data_ptr() - box.inbox.data_ptr())
    assert not agrees_with_the_library(group)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_ten_thousand_rounds_are_exact_while_ranks_run_ahead_of_each_other(ranks):
    """Each rank replays a graph on a stream of its own, and dawdles at random between its kernels."""
    most, hidden, rounds, replays, rng = 12, 4096, 200, 50, random.Random(ranks)
    boxes, norm = mailboxes(ranks, most, hidden, torch.bfloat16), Norm(randn(hidden, dtype=torch.bfloat16), 1e-5)
    schedule = [(rng.randint(1, most), rng.random() < 0.5) for _ in range(rounds)]
    parts = torch.zeros(ranks, rounds, most, hidden, dtype=torch.bfloat16, device=DEVICE)
    sums, used = torch.zeros_like(parts), torch.tensor([[n < tokens for n in range(most)] for tokens, _ in schedule])
    for two_shot in (False, True):  # compiles
        in_turn(boxes, parts[:, 0], sums[:, 0], norm, two_shot)

    def dawdle():
        if rng.random() < 0.25:
            torch.cuda._sleep(rng.choice([1_000, 20_000, 200_000]))

    graphs, streams = [torch.cuda.CUDAGraph() for _ in boxes], [torch.cuda.Stream() for _ in boxes]
    for rank, box in enumerate(boxes):
        with torch.cuda.graph(graphs[rank]):
            for number, (tokens, two_shot) in enumerate(schedule):
                dawdle()
                publish(parts[rank, number, :tokens], box, two_shot)
                if two_shot:
                    dawdle()
                    relay(tokens, box)
                dawdle()
                finish(sums[rank, number, :tokens], norm, box, two_shot)
    for _ in range(replays):
        parts.random_(-30, 31)  # Their sums are exact in bfloat16.
        sums.zero_()
        torch.cuda.synchronize()
        for rank in rng.sample(range(ranks), ranks):
            with torch.cuda.stream(streams[rank]):
                graphs[rank].replay()
        torch.cuda.synchronize()
        assert not any(box.stalled for box in boxes)
        assert torch.equal(sums, (parts.sum(0) * used[..., None].cuda()).expand_as(sums))
