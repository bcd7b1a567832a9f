"""`activation(a @ b + bias)` on tensor cores, for batches of matrices with any strides. Products of int8 are exact."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hocket.kernels.activation import activate, activate_torch
from hocket.kernels.device.info import DeviceInfo, await_inputs, dependent_launch, device_info
from hocket.kernels.gemm.tiles import Tile

BAND = constexpr(8)  # tiles of rows that stay in L2 while all the columns pass


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    a: tensor, b: tensor, bias: tensor, out: tensor, rows: tensor, columns: tensor, depth: tensor,
    a_batch: tensor, a_row: tensor, a_depth: tensor, b_batch: tensor, b_depth: tensor, b_column: tensor,
    BM: constexpr, BN: constexpr, BK: constexpr, RUN: constexpr, WHOLE: constexpr, ACTIVATION: constexpr,
    PDL: constexpr,
) -> None:  # fmt: skip
    """One program: BM rows by BN columns of one product. Rows come in whole runs, and the depth in WHOLE slices."""
    rows = rows // RUN * RUN  # This tells the compiler so.
    tiles, blocks = tl.cdiv(rows, BM), tl.cdiv(columns, BN)
    batch, job = (tl.program_id(0) // (tiles * blocks)).to(tl.int64), tl.program_id(0) % (tiles * blocks)
    top, within = job // (BAND * blocks) * BAND, job % (BAND * blocks)
    height = tl.minimum(tiles - top, BAND)
    m, n = (top + within % height) * BM + tl.arange(0, BM), within // height * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    # Spare rows and columns wrap round, which spares the loop their masks.
    left = a + batch * a_batch + (m % rows).to(tl.int64)[:, None] * a_row + k.to(tl.int64)[None, :] * a_depth
    right = b + batch * b_batch + (n % columns).to(tl.int64)[None, :] * b_column + k.to(tl.int64)[:, None] * b_depth
    SUM: constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((BM, BN), SUM)
    await_inputs(PDL)
    for step in range(tl.cdiv(depth, BK)):
        if WHOLE:
            x, w = tl.load(left), tl.load(right)
        else:
            x, w = tl.load(left, k[None, :] < depth - step * BK, 0), tl.load(right, k[:, None] < depth - step * BK, 0)
        total = tl.dot(x, w, total, input_precision="ieee", out_dtype=SUM)
        left += BK * tl.cast(a_depth, tl.int64)
        right += BK * tl.cast(b_depth, tl.int64)
    if bias is not None:
        total += tl.load(bias + n, n < columns, 0).to(SUM)[None, :]
    total = activate(total, ACTIVATION)
    at = out + (batch * rows + m)[:, None] * columns + n[None, :]
    tl.store(at, total.to(out.dtype.element_ty), (m < rows)[:, None] & (n < columns)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _copied_matmul(
    a: tensor, b: tensor, bias: tensor, out: tensor, rows: tensor, columns: tensor, depth: tensor,
    BM: constexpr, BN: constexpr, BK: constexpr, TRANSPOSED: constexpr, ACTIVATION: constexpr, PDL: constexpr,
) -> None:  # fmt: skip
    """One program: a tile after another, moved by the copy engine. Results leave in halves, to save shared memory."""
    blocks = tl.cdiv(columns, BN)
    await_inputs(PDL)
    for job in tl.range(tl.program_id(0), tl.cdiv(rows, BM) * blocks, tl.num_programs(0), flatten=True):
        m, n = job // blocks * BM, job % blocks * BN
        total = tl.zeros((BM, BN), tl.float32)
        for k in range(0, depth, BK):
            total = tl.dot(a.load([m, k]), b.load([n, k]).T if TRANSPOSED else b.load([k, n]), total)
        if bias is not None:
            total += tl.load(bias + n + tl.arange(0, BN), n + tl.arange(0, BN) < columns, 0).to(tl.float32)[None, :]
        halves = tl.reshape(activate(total, ACTIVATION).to(out.dtype), (BM, 2, BN // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        out.store([m, n], left)
        out.store([m, n + BN // 2], right)


def _blocks(a: Tensor, b: Tensor, out: Tensor, tile: Tile) -> list[TensorDescriptor] | None:
    """For the copy engine, if it can address the matrices, and `b` stays in L2."""
    right = (b, [tile.k, tile.n]) if b.stride(1) == 1 else (b.T, [tile.n, tile.k])
    sides = (a, [tile.m, tile.k]), right, (out, [tile.m, tile.n // 2])
    for x, _ in sides:
        if x.stride(1) != 1 or x.stride(0) < x.shape[1] or x.stride(0) * x.itemsize % 16 or x.data_ptr() % 16:
            return None
    return [TensorDescriptor.from_tensor(*side) for side in sides] if 0 < b.nbytes <= 2**24 else None


def matmul_tile(batch: int, rows: int, columns: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    """The largest that leaves few multiprocessors idle. It changes with the rows only at powers of two."""
    rows, k = max(16, triton.next_power_of_2(rows)), 128 // itemsize

    def fills(m: int, n: int, waves: float) -> bool:
        programs = batch * (rows // m) * triton.cdiv(columns, n)
        return bool(columns > n // 2 and programs >= waves * gpu_info.multiprocessors)

    if itemsize == 4:
        return Tile(min(rows, 64), 64, k, 4, 3)
    if gpu_info.roomy and itemsize == 2 and depth >= 2048 and fills(128, 256, 2):
        return Tile(128, 256, k, 8, 4)
    if fills(128, 128, 1):  # Two fit on a multiprocessor, so one's epilogue runs beside the other's product.
        return Tile(128, 128, k, 4, 3) if itemsize == 2 else Tile(128, 128, k, 8, 3, registers=128)
    if fills(64, 128, 0.7):
        return Tile(64, 128, k, 4, 4)
    return Tile(64, 64, k, 4, 4) if fills(64, 64, 0.7) else Tile(min(rows, 32), 32, 2 * k, 4, 4)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """[batch, rows, depth] by [batch, depth, columns]."""
    (batch, rows, depth), columns, gpu_info = a.shape, b.shape[2], device_info(a.device)
    out = a.new_empty(batch, rows, columns, dtype=a.dtype if a.is_floating_point() else torch.int32)
    tile = matmul_tile(batch, rows, columns, depth, a.itemsize, gpu_info)
    paired = gpu_info.capability == 90 and batch == 1 and tile[:3] == (128, 128, 64)
    if paired and (blocks := _blocks(a[0], b[0], out[0], tile)):
        _copied_matmul[(2 * gpu_info.multiprocessors,)](
            *blocks[:2], bias, blocks[2], rows, columns, depth, *tile[:3], b.stride(2) != 1, activation,
            num_warps=tile.warps, num_stages=tile.stages, **dependent_launch(a.device),
        )  # fmt: skip
        return out
    a_batch, b_batch = (a.stride(0), b.stride(0)) if batch > 1 else (0, 0)
    _matmul[(batch * triton.cdiv(rows, tile.m) * tile.blocks(columns),)](
        a, b, bias, out, rows, columns, depth, a_batch, *a.stride()[1:], b_batch, *b.stride()[1:],
        tile.m, tile.n, tile.k, 16 if a.stride(1) == 1 and rows % 16 == 0 else 1, depth % tile.k == 0, activation,
        num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, **dependent_launch(a.device),
    )  # fmt: skip
    return out


def matmul_torch(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if not a.is_floating_point():
        return (a.double() @ b.double()).long().int()
    return activate_torch(a @ b if bias is None else a @ b + bias, activation)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return matmul(x[None], weight.T[None], bias, activation)[0]


def activated_linear_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return matmul_torch(x, weight.T, bias, activation)
