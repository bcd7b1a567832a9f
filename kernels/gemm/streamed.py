"""4-bit weights times many tokens on Hopper. It is written in Gluon, which lets warps take different roles.

Two producer warps fill a ring of stages in shared memory through TMA. Each team, a warpgroup of four warps, unpacks 64
weight rows and multiplies them with the tokens, which all teams share. Teams keep their own pace, so while one unpacks
another has the tensor cores. Triton's own pipelines would hold all warps in step.

The kernel is persistent. A job is one tile of tokens times one block of weight rows, over one split of the depth.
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
class _Config:
    """The kernel's compile-time arguments, which its helpers take as `C`."""

    N: constexpr
    K: constexpr
    GATE: constexpr
    ADD: constexpr
    CODE: constexpr
    GROUP: constexpr
    PDL: constexpr
    PIECES: constexpr  # A tile of tokens is made of this many pieces, because a piece's size must be a power of two.
    TEAMS: constexpr
    SPLITS: constexpr
    STAGES: constexpr
    # The rest follow from those above.
    TEAM_OUTPUTS: constexpr  # With a gate, a team's 64 rows are this many gate rows and then their up rows.
    BLOCKS: constexpr
    STEPS: constexpr  # stages in one split


@triton.constexpr_function
def _config(*arguments: Any) -> _Config:
    """Takes the fields of `_Config` up to STAGES, in order."""
    n, k, gate, *_, teams, splits, _ = arguments
    team_outputs = 32 if gate else 64
    blocks = -(-n // (teams * team_outputs))
    steps = -(-k // BK.value) // splits
    return _Config(*map(constexpr, (*arguments, team_outputs, blocks, steps)))


@gluon.jit
def _locate_job(job: tensor, num_tiles: tensor, C: constexpr) -> tuple[tensor, tensor, tensor]:
    """Returns a job's tile of tokens, its block of rows and its split. Jobs go through the tiles band by band."""
    band_start = job // (C.SPLITS * BAND * C.BLOCKS) * BAND
    index_in_band = job // C.SPLITS % (BAND * C.BLOCKS)
    band_size = gl.minimum(num_tiles - band_start, BAND)
    tile = band_start + index_in_band % band_size
    block = index_in_band // band_size
    return tile, block, job % C.SPLITS


@gluon.jit
def _produce(
    source: tensor, ring: shared, full: shared, empty: shared, num_tiles: tensor, IS_TOKENS: constexpr, C: constexpr
) -> None:
    """A producer warp: loads either the tokens or the weights into their ring."""
    BUFFERS: constexpr = C.PIECES if IS_TOKENS else C.TEAMS  # in one stage
    ROWS: constexpr = source.block_type.shape[0]
    LOADS: constexpr = ring.shape[1] // ROWS  # A gated weight takes two for each buffer: gate rows and up rows.
    if IS_TOKENS:  # Weights need not wait for the previous kernel.
        await_inputs(C.PDL)
    steps_done = 0
    for job in range(gl.program_id(0), num_tiles * C.BLOCKS * C.SPLITS, gl.num_programs(0)):
        tile, block, split = _locate_job(job, num_tiles, C)
        for step in range(split * C.STEPS, (split + 1) * C.STEPS):
            stage = steps_done % C.STAGES
            mbarrier.wait(empty.index(stage), (steps_done // C.STAGES & 1) ^ 1)
            mbarrier.expect(full.index(stage), BUFFERS * LOADS * source.block_type.nbytes)
            for buffer in gl.static_range(BUFFERS):
                row = ((tile if IS_TOKENS else block) * BUFFERS + buffer) * ROWS
                k = step * ring.shape[2]
                for load in gl.static_range(LOADS):
                    destination = ring.index(stage * BUFFERS + buffer).slice(load * ROWS, ROWS)
                    _tma_load(source, [load * C.N + row, k], full.index(stage), destination)
            steps_done += 1


@gluon.jit
def _team_rows(block: tensor, LAYOUT: constexpr, C: constexpr) -> tensor:
    """Returns the indices [64, 1] of a team's weight rows. Past the end the last row repeats."""
    n = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    outputs = gl.minimum(block * C.TEAM_OUTPUTS + n % C.TEAM_OUTPUTS, C.N - 1)
    return outputs + n // C.TEAM_OUTPUTS * C.N


@gluon.jit
def _stage_scales(scales: tensor, zeros: tensor, rows: tensor, step: tensor, C: constexpr) -> tl.tuple:
    """Returns the stored (scale, zero) of each run of columns that shares them in one stage."""
    SHORT_RUN: constexpr = 64 if C.GROUP % 64 == 0 else 32
    RUN: constexpr = BK if C.GROUP % BK == 0 else SHORT_RUN
    stored: tl.tuple = ()
    for k in gl.static_range(0, BK, RUN):
        stored = stored + (load_scales(scales, zeros, rows, step * BK + k, C.K, C.GROUP, 1),)  # noqa: RUF005
    return stored


@gluon.jit
def _consume(pipeline: tl.tuple, num_tiles: tensor, arguments: tl.tuple, TEAM: constexpr, C: constexpr) -> None:
    """A team: unpacks its weight rows stage by stage, and multiplies them with the tokens.

    `arguments` holds the last seven run-time arguments of `_finish`, and then the weight's scales and zeros.
    """
    x_ring, w_ring, full, empty = pipeline
    DTYPE: constexpr = x_ring.dtype
    BM: constexpr = x_ring.shape[1]
    ACC_LAYOUT: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BM, 16])
    W_LAYOUT: constexpr = gl.DotOperandLayout(0, ACC_LAYOUT, 2)
    steps_done = 0
    for job in range(gl.program_id(0), num_tiles * C.BLOCKS * C.SPLITS, gl.num_programs(0)):
        tile, block, split = _locate_job(job, num_tiles, C)
        block = block * C.TEAMS + TEAM
        rows = _team_rows(block, W_LAYOUT, C)
        # Scales are loaded one step ahead.
        next_scales = _stage_scales(arguments[7], arguments[8], rows, split * C.STEPS, C)
        await_inputs(C.PDL)
        accs = (gl.zeros((64, BM), gl.float32, ACC_LAYOUT),) * C.PIECES
        for step in range(split * C.STEPS, (split + 1) * C.STEPS):
            step_scales = next_scales
            next_scales = _stage_scales(arguments[7], arguments[8], rows, step + 1, C)
            stage = steps_done % C.STAGES
            mbarrier.wait(full.index(stage), steps_done // C.STAGES & 1)
            words: tl.tuple = ()
            for k in gl.static_range(0, BK // 4, 8):
                chunk_words = w_ring.index(stage * C.TEAMS + TEAM).slice(k, 8, 1).load(W_LAYOUT)
                words = words + (chunk_words,)  # noqa: RUF005
            # The wait below takes the operands too, which keeps their registers from other uses while products run.
            operands: tl.tuple = ()
            for chunk in gl.static_range(BK // 32):
                stored = step_scales[chunk * 32 * len(step_scales) // BK]
                scale, zero, bias = decode_scales(stored[0], stored[1], C.CODE, 90)
                offset = gl.cast(nibble_offset(zero, C.CODE, DTYPE), DTYPE)
                raw = gl.convert_layout(raw_nibbles(words[chunk], C.CODE, DTYPE), W_LAYOUT, assert_trivial=True)
                w = scaled_nibbles(raw, gl.cast(scale, DTYPE), offset, gl.cast(bias, DTYPE), C.CODE)
                in_flight: tl.tuple = ()
                for piece in gl.static_range(C.PIECES):
                    x = x_ring.index(stage * C.PIECES + piece).slice(chunk * 32, 32, 1).permute((1, 0))
                    in_flight = in_flight + (warpgroup_mma(w, x, accs[piece], is_async=True),)  # noqa: RUF005
                accs = in_flight
                operands = operands + (w,)  # noqa: RUF005
            accs = warpgroup_mma_wait(0, accs + operands)[: C.PIECES]
            mbarrier.arrive(empty.index(stage))
            steps_done += 1
        _finish(accs, tile, block, split, num_tiles, *arguments[:7], C)


@gluon.jit
def _finish(
    accs: tl.tuple,  # [64, BM] for each piece
    # The job.
    tile: tensor,
    block: tensor,
    split: tensor,
    num_tiles: tensor,
    # The kernel's own arguments.
    out: tensor,
    partials: tensor,
    arrivals: tensor,
    num_tokens: tensor,
    scale: tensor,
    gains: tensor,
    bias: tensor,
    C: constexpr,
) -> None:
    """The last of a tile's splits to finish sums them, in an order that gives the same bits whichever it is."""
    BM: constexpr = accs[0].shape[1]
    ACC_LAYOUT: constexpr = accs[0].type.layout
    is_last = True
    if C.SPLITS > 1:
        tile_index = block * num_tiles + tile
        m = gl.arange(0, BM, gl.SliceLayout(0, ACC_LAYOUT))[None, :]
        # These offsets put the numbers of one warp side by side.
        offsets = m // 8 * 512 + gl.arange(0, 64, gl.SliceLayout(1, ACC_LAYOUT))[:, None] * 8 + m % 8
        base = partials + tile_index * (C.SPLITS * C.PIECES * 64 * BM) + offsets
        for piece in gl.static_range(C.PIECES):
            gl.store(base + (split * C.PIECES + piece) * 64 * BM, accs[piece])
        tl.debug_barrier()
        is_last = gl.atomic_add(arrivals + tile_index, 1) == C.SPLITS - 1
    if is_last:
        if C.SPLITS > 1:
            gl.store(arrivals + tile_index, 0)
        for piece in gl.static_range(C.PIECES):
            acc = accs[piece]
            if C.SPLITS > 1:
                acc += gl.load(base + ((split ^ 1) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
            if C.SPLITS == 4:
                third = gl.load(base + ((split ^ 2) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
                fourth = gl.load(base + ((split ^ 3) * C.PIECES + piece) * 64 * BM, cache_modifier=".cg")
                acc += third + fourth
            if gains is not None:
                acc *= gl.load(gains + _team_rows(block, ACC_LAYOUT, C))
            if bias is not None:
                acc += gl.load(bias + _team_rows(block, ACC_LAYOUT, C)).to(gl.float32)
            product = acc.to(out.dtype.element_ty)
            first_token = (tile * C.PIECES + piece) * BM
            _store(product, first_token, block, out, num_tokens, scale, C)


@gluon.jit
def _store(
    product: tensor, first_token: tensor, block: tensor, out: tensor, num_tokens: tensor, scale: tensor, C: constexpr
) -> None:
    """`product` is [rows, tokens], already in 16 bits, which halves the shared memory that its transpose needs."""
    BM: constexpr = product.shape[1]
    if C.GATE is None:
        result = gl.convert_layout(product.permute((1, 0)), gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
    else:
        PAIRS: constexpr = gl.BlockedLayout([1, 8, 2], [8, 4, 1], [4, 1, 1], [2, 1, 0])
        pairs = product.reshape((2, 32, BM)).permute((2, 1, 0))
        gate, up = gl.split(gl.convert_layout(pairs, PAIRS).to(gl.float32))
        result = apply_gate(gate, up, C.GATE)
    tokens = first_token + gl.arange(0, BM, gl.SliceLayout(1, result.type.layout))[:, None]
    columns = block * C.TEAM_OUTPUTS + gl.arange(0, C.TEAM_OUTPUTS, gl.SliceLayout(0, result.type.layout))[None, :]
    live = (tokens < num_tokens) & (columns < C.N)
    pointers = out + tokens.to(gl.int64) * C.N + columns
    result = result.to(gl.float32) * scale
    if C.ADD:
        result += gl.load(pointers, live, 0).to(gl.float32)
    gl.store(pointers, result, live)


@gluon.jit(do_not_specialize=["num_tokens"])
def streamed_product(
    x: tensor,  # a TMA descriptor of [tokens, K]
    words: tensor,  # a TMA descriptor of the weight's codes
    out: tensor,  # [tokens, N]
    partials: tensor,  # float32 results of the splits
    arrivals: tensor,  # how many splits of each tile have finished
    num_tokens: tensor,
    # The epilogue, and the weight's scales and zeros.
    scale: tensor,
    gains: tensor,
    bias: tensor,
    scales: tensor,
    zeros: tensor,
    # See `_Config`.
    N: constexpr,
    K: constexpr,
    GATE: constexpr,
    ADD: constexpr,
    CODE: constexpr,
    GROUP: constexpr,
    PIECES: constexpr,
    TEAMS: constexpr,
    SPLITS: constexpr,
    STAGES: constexpr,
    PDL: constexpr,
) -> None:
    """One program: its share of the jobs, each a tile of tokens times 64 rows for each team, over one split."""
    C: constexpr = _config(N, K, GATE, ADD, CODE, GROUP, PDL, PIECES, TEAMS, SPLITS, STAGES)
    BM: constexpr = x.block_type.shape[0]
    x_ring = gl.allocate_shared_memory(x.dtype, [STAGES * PIECES, BM, BK], x.layout)
    w_ring = gl.allocate_shared_memory(words.dtype, [STAGES * TEAMS, 64, BK // 4], words.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 2)  # A stage is full when both producers have delivered.
        mbarrier.init(empty.index(stage), TEAMS)  # It is empty when every team has finished with it.
    num_tiles = gl.cdiv(num_tokens, PIECES * BM)
    pipeline = (x_ring, w_ring, full, empty)
    arguments = (out, partials, arrivals, num_tokens, scale, gains, bias, scales, zeros)
    # The two lists of numbers give the warps and the registers of every role but the first.
    if TEAMS == 2:
        gl.warp_specialize(
            [
                (_consume, (pipeline, num_tiles, arguments, 0, C)),
                (_consume, (pipeline, num_tiles, arguments, 1, C)),
                (_produce, (x, x_ring, full, empty, num_tiles, True, C)),
                (_produce, (words, w_ring, full, empty, num_tiles, False, C)),
            ],
            [4, 1, 1],
            [240, 24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (pipeline, num_tiles, arguments, 0, C)),
                (_consume, (pipeline, num_tiles, arguments, 1, C)),
                (_consume, (pipeline, num_tiles, arguments, 2, C)),
                (_produce, (x, x_ring, full, empty, num_tiles, True, C)),
                (_produce, (words, w_ring, full, empty, num_tiles, False, C)),
            ],
            [4, 4, 1, 1],
            [160, 160, 24, 24],
        )
