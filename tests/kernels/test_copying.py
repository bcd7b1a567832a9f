import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hocket import ops
from hocket.kernels import copying
from support.tensors import DEVICE, ints

NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES = [getattr(torch, name) for name in NAMES.split()]
shapes = st.lists(st.integers(1, 5), max_size=2).flatmap(
    lambda outer: st.permutations([*outer, 70, 3]) | st.just(outer) | st.just([*outer, 0]) | st.just([4200])
)
few = settings(max_examples=25)  # Nearly each is another variant to compile.


def numbers(count, dtype, signed=False):
    return ((torch.rand(count, dtype=torch.float64, device=DEVICE) - 0.5 * signed) * 120).to(dtype)


@st.composite
def layouts(draw, shape, may_repeat=False):
    """Strides, an offset, and the size of a storage with room on both sides."""
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 2]))
    for axis in draw(st.permutations(range(len(shape)))):
        if not (may_repeat and draw(st.integers(0, 5)) == 0):
            strides[axis], step = step, step * (max(1, shape[axis]) + draw(st.sampled_from([0, 0, 3])))
    return strides, draw(st.sampled_from([32, 33])), step + 80


@few
@given(st.data(), shapes, st.sampled_from(DTYPES), st.sampled_from(DTYPES), st.booleans())
def test_a_copy_is_torchs_and_touches_nothing_else(data, shape, to, at, moved):
    (*out, out_size), (*source, source_size) = data.draw(layouts(shape)), data.draw(layouts(shape, True))
    shifts = [data.draw(st.sampled_from([-32, -3, 0, 16, 21])) if moved else 0 for _ in "ab"]
    memory, got = numbers(source_size, at, at.is_signed and to != torch.uint8), numbers(out_size, to)
    expected, reference = got.clone(), got.clone()
    wanted = memory.as_strided(shape, source[0], source[1] + shifts[1])
    expected.as_strided(shape, out[0], out[1] + shifts[0]).copy_(wanted)
    for run, into in (copying.copy, got), (copying.copy_torch, reference):
        run(into.as_strided(shape, *out), memory.as_strided(shape, *source), *(map(ints, shifts) if moved else ()))
        assert torch.equal(into, expected)


@few
@given(st.data(), shapes, st.sampled_from([*DTYPES, torch.complex64]), st.sampled_from([0, 1, 2.7, 100]))
def test_a_fill_is_torchs_and_touches_nothing_else(data, shape, dtype, value):
    *out, size = data.draw(layouts(shape))
    expected = (got := numbers(size, dtype)).clone()
    expected.as_strided(shape, *out).fill_(value)
    copying.fill(got.as_strided(shape, *out), value)
    assert torch.equal(got, expected)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("to", [torch.bool, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_odd_numbers_convert_as_in_torch(to):
    odd = [torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, 3.4e38, 65520, 1 + 2**-8, 1 + 3 * 2**-8, 1e-40, 6e-8]
    source = torch.tensor(odd, device=DEVICE)
    copying.copy(got := torch.empty_like(source, dtype=to), source)
    torch.testing.assert_close(got, source.to(to), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("run", [copying.copy, copying.copy_torch])
@pytest.mark.parametrize("shifts", [(5, 0), (-3, 0), (0, 1), (0, -(2**31))])
def test_an_offset_that_leaves_the_storage_copies_nothing(run, shifts):
    out = torch.zeros(10, device=DEVICE)
    run(out[2:6], torch.ones(4, device=DEVICE), *map(ints, shifts))
    assert not out.any()


@pytest.mark.parametrize("run", [copying.copy_pages, copying.copy_pages_torch])
@pytest.mark.parametrize("width", [7, 4096])
def test_pages_are_gathered_and_scattered_and_those_that_do_not_exist_skipped(run, width):
    pool, pages = torch.randn(2, 9, width, device=DEVICE).transpose(0, 1), ints([8, -1, 0, 9, 3])
    run(some := torch.zeros(5, 2, width, device=DEVICE, dtype=torch.float64), pool, None, pages)
    assert torch.equal(some[::2], pool[[8, 0, 3]].double()) and not some[1::2].any()
    expected = pool.clone()
    expected[[8, 0, 3]] *= 2
    run(pool, 2 * some, pages, None)
    assert torch.equal(pool, expected)


def test_the_public_functions_return_what_they_wrote():
    x, pages = torch.arange(12.0, device=DEVICE).view(3, 4), ints([3, 1])
    assert torch.equal(ops.copy(torch.empty_like(x), x[0], source_offset=ints(4)), x[1].expand(3, 4))
    assert torch.equal(some := ops.gather_pages(x.new_empty(3, 2), x, pages, dim=1), x[:, [3, 1]])
    assert torch.equal(ops.scatter_pages(ops.fill(torch.empty_like(x), 0), some, pages, dim=-1), x * (x % 2))


def test_they_work_compiled():
    def moves(memory, x, pages, offset):
        ops.copy(ops.fill(memory, 2**60 + 1)[:4], x[0], out_offset=offset, source_offset=offset)
        some = ops.gather_pages(x.new_empty(3, 2), x, pages, dim=1)
        return ops.scatter_pages(ops.fill(torch.empty_like(x), 0.5), some, pages, dim=1)

    memory, x = torch.zeros(9, dtype=torch.int64, device=DEVICE), torch.arange(12.0, device=DEVICE).view(3, 4)
    got = torch.compile(moves, backend="aot_eager", fullgraph=True)(memory, x, ints([3, 1]), ints(4))
    assert torch.equal(got, x.where(x % 2 == 1, 0.5))
    assert memory.tolist() == [2**60 + 1] * 4 + [4, 5, 6, 7, 2**60 + 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.copy(x, x.T), "does not broadcast"),
        (lambda x: ops.copy(x[:1].expand(2, 3), x), "share one place"),
        (lambda x: ops.copy(x, x.to(torch.float8_e4m3fn)), "cannot be converted"),
        (lambda x: ops.copy(x, x, out_offset=3), "out_offset must be a tensor"),
        (lambda x: ops.copy(x, x, out_offset=ints([1, 2])), "one number"),
        (lambda x: ops.copy(x, x.to("meta")), "on one GPU"),
        (lambda x: ops.fill(x.to(torch.complex128), 1), "8 bytes"),
        (lambda x: ops.gather_pages(x, x, ints([0])), "1 pages would be read, and 2 written"),
        (lambda x: ops.gather_pages(x, x.T, ints([0, 1])), "A page of out"),
        (lambda x: ops.scatter_pages(x, x, ints([[0, 1]])), "one dimension"),
    ],
)
def test_a_wrong_argument_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(torch.zeros(2, 3, device=DEVICE))


@pytest.mark.gpu
def test_a_graph_reads_its_offset_at_each_replay():
    source, out, offset = torch.arange(9000.0, device=DEVICE), torch.empty(5000, device=DEVICE), ints(0)
    ops.copy(out, source[:5000], source_offset=offset)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ops.copy(out, source[:5000], source_offset=offset)
    for shift in 7, 64:
        offset.fill_(shift)
        graph.replay()
        assert torch.equal(out, source[shift : shift + 5000])


@pytest.mark.gpu
def test_pages_travel_to_pinned_memory_and_back():
    pool, host = torch.randn(9, 8192, device=DEVICE), torch.zeros(4, 8192, pin_memory=True)
    ops.copy_pages(host, pool, ints([3, 0]), ints([5, 6]))
    assert torch.equal(ops.gather_pages(pool.new_empty(2, 8192), host, ints([0, 3])), pool[[6, 5]])


@pytest.mark.gpu
def test_more_than_two_billion_elements():
    source = torch.randint(100, (2**16 + 64, 2**15), dtype=torch.uint8, device=DEVICE)
    out = torch.empty_like(source)
    assert ops.fill(out, 7).aminmax() == (7, 7)
    assert torch.equal(ops.copy(out, source), source)
    assert torch.equal(ops.copy(out.view(2**15, -1), source.T), source.T)
    assert torch.equal(
        ops.copy(out[:2], source[:2], source_offset=torch.tensor(2**31, device=DEVICE)), source[2**16 :][:2]
    )
    assert torch.equal(ops.gather_pages(out[:1], source, ints([2**16 + 5])), source[2**16 + 5][None])
    del source, out
    torch.cuda.empty_cache()
