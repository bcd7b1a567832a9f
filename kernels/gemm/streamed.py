"""4-bit weights times many tokens on Hopper. It is written in Gluon, which lets warps take different roles.

Two warps fill a ring of stages in shared memory through the copy engine. Each team of four warps unpacks 64 weight rows
and multiplies them with the tokens, which all teams share. Teams keep their own pace, so while one unpacks another has
the tensor cores. Triton's own pipelines hold all warps in step.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language import shared_memory_descriptor as shared
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma, warpgroup_mma, warpgroup_mma_wait

from hocket.kernels.activation import apply_gate
from hocket.kernels.device.info import await_inputs
from hocket.kernels.quant.scales import decode_scales, load_scales
from hocket.kernels.quant.unpacking import nibble_offset, raw_nibbles, scaled_nibbles

BK = constexpr(128)  # the depth of a stage
BAND = constexpr(8)  # tiles of tokens that stay in L2 while all the weights pass
_tma_load = getattr(tma, "async_load", tma.async_copy_global_to_shared)  # Later Tritons have only the first name.


@dataclass(frozen=True)
class _Sizes:
    N: constexpr
    K: constexpr
    GATE: constexpr
    ADD: constexpr
    CODE: constexpr
    GROUP: constexpr
    PDL: constexpr
    PIECES: constexpr  # of a tile, whose sizes must be powers of two
    TEAMS: constexpr
    SPLITS: constexpr
    STAGES: constexpr
    WIDE: constexpr  # a team's outputs. If gated, its rows are that many gates and then their ups
    BLOCKS: constexpr
    STEPS: constexpr  # in a split


@triton.constexpr_function
def _sizes(*given: Any) -> _Sizes:
    n, k, gate, *_, teams, splits, _ = given
    wide = 32 if gate else 64
    return _Sizes(*map(constexpr, (*given, wide, -(-n // (teams * wide)), -(-k // BK.value) // splits)))


@gluon.jit
def _job(job: tensor, tiles: tensor, C: constexpr) -> tuple[tensor, tensor, tensor]:
    """Its tile of tokens, its block of rows and its split."""
    top, within = job // (C.SPLITS * BAND * C.BLOCKS) * BAND, job // C.SPLITS % (BAND * C.BLOCKS)
    height = gl.minimum(tiles - top, BAND)
    return top + within % height, within // height, job % C.SPLITS


@gluon.jit
def _fetch(
    source: tensor, ring: shared, full: shared, empty: shared, tiles: tensor, TOKENS: constexpr, C: constexpr
) -> None:
    """Weights need not wait for the kernel before."""
    COUNT: constexpr = C.PIECES if TOKENS else C.TEAMS
    ROWS: constexpr = source.block_type.shape[0]
    HALVES: constexpr = ring.shape[1] // ROWS
    if TOKENS:
        await_inputs(C.PDL)
    turn = 0
    for job in range(gl.program_id(0), tiles * C.BLOCKS * C.SPLITS, gl.num_programs(0)):
        tile, block, split = _job(job, tiles, C)
        for step in range(split * C.STEPS, (split + 1) * C.STEPS):
            stage = turn % C.STAGES
            mbarrier.wait(empty.index(stage), turn // C.STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), COUNT * HALVES * source.block_type.nbytes)
            for i in gl.static_range(COUNT):
                row, k = ((tile if TOKENS else block) * COUNT + i) * ROWS, step * ring.shape[2]
                for half in gl.static_range(HALVES):
                    room = ring.index(stage * COUNT + i).slice(half * ROWS, ROWS)
                    _tma_load(source, [half * C.N + row, k], full.index(stage), room)
            turn += 1


@gluon.jit
def _rows(block: tensor, LAYOUT: constexpr, C: constexpr) -> tensor:
    n = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    return gl.minimum(block * C.WIDE + n % C.WIDE, C.N - 1) + n // C.WIDE * C.N


@gluon.jit
def _stage_scales(scales: tensor, zeros: tensor, rows: tensor, step: tensor, C: constexpr) -> tl.tuple:
    stored: tl.tuple = ()
    for k in gl.static_range(0, BK, BK if C.GROUP % BK == 0 else 64 if C.GROUP % 64 == 0 else 32):
        stored = stored + (load_scales(scales, zeros, rows, step * BK + k, C.K, C.GROUP, 1),)  # noqa: RUF005
    return stored


@gluon.jit
def _multiply(pipe: tl.tuple, tiles: tensor, given: tl.tuple, TEAM: constexpr, C: constexpr) -> None:
    """`given` is as `_finish` takes it, and then the scales and zeros."""
    x_ring, w_ring, full, empty = pipe
    DTYPE: constexpr = x_ring.dtype
    BM: constexpr = x_ring.shape[1]
    SUMS: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 16])
    LEFT: constexpr = gl.DotOperandLayout(0, SUMS, 2)
    turn = 0
    for job in range(gl.program_id(0), tiles * C.BLOCKS * C.SPLITS, gl.num_programs(0)):
        tile, block, split = _job(job, tiles, C)
        block = block * C.TEAMS + TEAM
        rows = _rows(block, LEFT, C)
        coming = _stage_scales(given[7], given[8], rows, split * C.STEPS, C)
        await_inputs(C.PDL)
        totals = (gl.zeros((64, BM), gl.float32, SUMS),) * C.PIECES
        for step in range(split * C.STEPS, (split + 1) * C.STEPS):
            stored, coming = coming, _stage_scales(given[7], given[8], rows, step + 1, C)
            stage = turn % C.STAGES
            mbarrier.wait(full.index(stage), turn // C.STAGES & 1)
            words: tl.tuple = ()
            for k in gl.static_range(0, BK // 4, 8):
                words = words + (w_ring.index(stage * C.TEAMS + TEAM).slice(k, 8, 1).load(LEFT),)  # noqa: RUF005
            operands: tl.tuple = ()  # The wait keeps their registers from other uses while products run.
            for chunk in gl.static_range(BK // 32):
                own = stored[chunk * 32 * len(stored) // BK]
                scale, zero, bias = decode_scales(own[0], own[1], C.CODE, 90)
                offset = gl.cast(nibble_offset(zero, C.CODE, DTYPE), DTYPE)
                raw = gl.convert_layout(raw_nibbles(words[chunk], C.CODE, DTYPE), LEFT, assert_trivial=True)
                w = scaled_nibbles(raw, gl.cast(scale, DTYPE), offset, gl.cast(bias, DTYPE), C.CODE)
                running: tl.tuple = ()
                for piece in gl.static_range(C.PIECES):
                    x = x_ring.index(stage * C.PIECES + piece).slice(chunk * 32, 32, 1).permute((1, 0))
                    running = running + (warpgroup_mma(w, x, totals[piece], is_async=True),)  # noqa: RUF005
                totals, operands = running, operands + (w,)  # noqa: RUF005
            totals = warpgroup_mma_wait(0, totals + operands)[: C.PIECES]
            mbarrier.arrive(empty.index(stage))
            turn += 1
        _finish(totals, tile, block, split, tiles, *given[:7], C)


@gluon.jit
def _finish(
    totals: tl.tuple, tile: tensor, block: tensor, split: tensor, tiles: tensor, out: tensor, partial: tensor,
    arrivals: tensor, count: tensor, scale: tensor, gains: tensor, bias: tensor, C: constexpr,
) -> None:  # fmt: skip
    """The last of a tile's splits to finish sums them, in an order that gives the same bits whichever it is."""
    BM: constexpr = totals[0].shape[1]
    SUMS: constexpr = totals[0].type.layout
    last = True
    if C.SPLITS > 1:
        place, m = block * tiles + tile, gl.arange(0, BM, gl.SliceLayout(0, SUMS))[None, :]
        mine = m // 8 * 512 + gl.arange(0, 64, gl.SliceLayout(1, SUMS))[:, None] * 8 + m % 8  # a warp's side by side
        mine = partial + place * (C.SPLITS * C.PIECES * 64 * BM) + mine
        for piece in gl.static_range(C.PIECES):
            gl.store(mine + (split * C.PIECES + piece) * 64 * BM, totals[piece])
        tl.debug_barrier()
        last = gl.atomic_add(arrivals + place, 1) == C.SPLITS - 1
    if last:
        if C.SPLITS > 1:
            gl.store(arrivals + place, 0)
        for piece in gl.static_range(C.PIECES):
            total = totals[piece]
            if C.SPLITS > 1:
                total += gl.load(mine + ((split ^ 1) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
            if C.SPLITS == 4:
                other = gl.load(mine + ((split ^ 2) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
                total += other + gl.load(mine + ((split ^ 3) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
            if gains is not None:
                total *= gl.load(gains + _rows(block, SUMS, C))
            if bias is not None:
                total += gl.load(bias + _rows(block, SUMS, C)).to(gl.float32)
            _store(total.to(out.dtype.element_ty), (tile * C.PIECES + piece) * BM, block, out, count, scale, C)


@gluon.jit
def _store(total: tensor, top: tensor, block: tensor, out: tensor, count: tensor, scale: tensor, C: constexpr) -> None:
    """`total` is [rows, tokens]. It is rounded before it turns round, which halves the shared memory for that."""
    BM: constexpr = total.shape[1]
    if C.GATE is None:
        result = gl.convert_layout(total.permute((1, 0)), gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    else:
        PAIRS: constexpr = gl.BlockedLayout([1, 8, 2], [8, 4, 1], [4, 1, 1], [2, 1, 0])
        gate, up = gl.split(gl.convert_layout(total.reshape((2, 32, BM)).permute((2, 1, 0)), PAIRS).to(gl.float32))
        result = apply_gate(gate, up, C.GATE)
    tokens = top + gl.arange(0, BM, gl.SliceLayout(1, result.type.layout))[:, None]
    columns = block * C.WIDE + gl.arange(0, C.WIDE, gl.SliceLayout(0, result.type.layout))[None, :]
    live, at = (tokens < count) & (columns < C.N), out + tokens.to(gl.int64) * C.N + columns
    result = result.to(gl.float32) * scale
    if C.ADD:
        result += gl.load(at, live, 0).to(gl.float32)
    gl.store(at, result, live)


@gluon.jit(do_not_specialize=["count"])
def streamed_product(
    x: tensor, words: tensor, out: tensor, partial: tensor, arrivals: tensor, count: tensor, scale: tensor,
    gains: tensor, bias: tensor, scales: tensor, zeros: tensor, N: constexpr, K: constexpr, GATE: constexpr,
    ADD: constexpr, CODE: constexpr, GROUP: constexpr,
    PIECES: constexpr, TEAMS: constexpr, SPLITS: constexpr, STAGES: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: its share of the jobs, each a tile of tokens times 64 rows for each team, over one split."""
    C: constexpr = _sizes(N, K, GATE, ADD, CODE, GROUP, PDL, PIECES, TEAMS, SPLITS, STAGES)
    BM: constexpr = x.block_type.shape[0]
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES * PIECES, BM, BK], x.layout)
    w_ring = gl.allocate_shared_memory(words.dtype, [STAGES * TEAMS, 64, BK // 4], words.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 2)
        mbarrier.init(empty.index(stage), TEAMS)
    tiles, pipe = gl.cdiv(count, PIECES * BM), (x_ring, w_ring, full, empty)
    given = out, partial, arrivals, count, scale, gains, bias, scales, zeros
    if TEAMS == 2:
        gl.warp_specialize(
            [
                (_multiply, (pipe, tiles, given, 0, C)),
                (_multiply, (pipe, tiles, given, 1, C)),
                (_fetch, (x, x_ring, full, empty, tiles, True, C)),
                (_fetch, (words, w_ring, full, empty, tiles, False, C)),
            ],
            [4, 1, 1], [240, 24, 24],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_multiply, (pipe, tiles, given, 0, C)),
                (_multiply, (pipe, tiles, given, 1, C)),
                (_multiply, (pipe, tiles, given, 2, C)),
                (_fetch, (x, x_ring, full, empty, tiles, True, C)),
                (_fetch, (words, w_ring, full, empty, tiles, False, C)),
            ],
            [4, 4, 1, 1], [160, 160, 24, 24],
        )  # fmt: skip
