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

BAND = constexpr(8)  # This many tiles of rows stay in L2 while all the columns pass.


_MAX_TMA_BYTES = 2**24  # The TMA kernel has no bands, so it needs all of `b` to stay in L2.


@triton.jit(do_not_specialize=["rows"])
def _matmul(
    a: tensor,  # [batch, rows, depth]
    b: tensor,  # [batch, depth, columns]
    bias: tensor,  # [columns] or None
    out: tensor,  # [batch, rows, columns]
    rows: tensor,
    columns: tensor,
    depth: tensor,
    # Strides.
    a_batch_stride: tensor,
    a_row_stride: tensor,
    a_depth_stride: tensor,
    b_batch_stride: tensor,
    b_depth_stride: tensor,
    b_column_stride: tensor,
    # The tile.
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    ROW_MULTIPLE: constexpr,  # a number that divides `rows`
    EVEN_K: constexpr,  # whether BK divides `depth`
    ACTIVATION: constexpr,
    PDL: constexpr,
) -> None:
    """One program: BM rows by BN columns of one product."""
    rows = rows // ROW_MULTIPLE * ROW_MULTIPLE  # This changes nothing, but lets the compiler use wider loads.
    num_tiles = tl.cdiv(rows, BM)
    num_blocks = tl.cdiv(columns, BN)
    batch = (tl.program_id(0) // (num_tiles * num_blocks)).to(tl.int64)
    job = tl.program_id(0) % (num_tiles * num_blocks)
    band_start = job // (BAND * num_blocks) * BAND
    index_in_band = job % (BAND * num_blocks)
    band_size = tl.minimum(num_tiles - band_start, BAND)
    m = (band_start + index_in_band % band_size) * BM + tl.arange(0, BM)
    n = index_in_band // band_size * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)

    # Rows and columns past the end wrap around, so the loop needs no masks for them.
    a_rows = a + batch * a_batch_stride + (m % rows).to(tl.int64)[:, None] * a_row_stride
    a_pointers = a_rows + k.to(tl.int64)[None, :] * a_depth_stride
    b_columns = b + batch * b_batch_stride + (n % columns).to(tl.int64)[None, :] * b_column_stride
    b_pointers = b_columns + k.to(tl.int64)[:, None] * b_depth_stride
    ACC_DTYPE: constexpr = tl.int32 if a.dtype.element_ty == tl.int8 else tl.float32
    acc = tl.zeros((BM, BN), ACC_DTYPE)
    await_inputs(PDL)
    for step in range(tl.cdiv(depth, BK)):
        if EVEN_K:
            a_tile = tl.load(a_pointers)
            b_tile = tl.load(b_pointers)
        else:
            a_tile = tl.load(a_pointers, k[None, :] < depth - step * BK, 0)
            b_tile = tl.load(b_pointers, k[:, None] < depth - step * BK, 0)
        acc = tl.dot(a_tile, b_tile, acc, input_precision="ieee", out_dtype=ACC_DTYPE)
        a_pointers += BK * tl.cast(a_depth_stride, tl.int64)
        b_pointers += BK * tl.cast(b_depth_stride, tl.int64)

    if bias is not None:
        acc += tl.load(bias + n, n < columns, 0).to(ACC_DTYPE)[None, :]
    acc = activate(acc, ACTIVATION)
    out_pointers = out + (batch * rows + m)[:, None] * columns + n[None, :]
    tl.store(out_pointers, acc.to(out.dtype.element_ty), (m < rows)[:, None] & (n < columns)[None, :])


@triton.jit(do_not_specialize=["rows"])
def _copied_matmul(
    a: tensor,  # a TMA descriptor of [rows, depth]
    b: tensor,  # a TMA descriptor of [depth, columns], or with TRANSPOSED of [columns, depth]
    bias: tensor,  # [columns] or None
    out: tensor,  # a TMA descriptor of [rows, columns]
    rows: tensor,
    columns: tensor,
    depth: tensor,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    TRANSPOSED: constexpr,
    ACTIVATION: constexpr,
    PDL: constexpr,
) -> None:
    """One program: one tile after another, loaded and stored through TMA."""
    num_blocks = tl.cdiv(columns, BN)
    await_inputs(PDL)
    for job in tl.range(tl.program_id(0), tl.cdiv(rows, BM) * num_blocks, tl.num_programs(0), flatten=True):
        m = job // num_blocks * BM
        n = job % num_blocks * BN
        acc = tl.zeros((BM, BN), tl.float32)
        for k in range(0, depth, BK):
            a_tile = a.load([m, k])
            b_tile = b.load([n, k]).T if TRANSPOSED else b.load([k, n])
            acc = tl.dot(a_tile, b_tile, acc)
        if bias is not None:
            acc += tl.load(bias + n + tl.arange(0, BN), n + tl.arange(0, BN) < columns, 0).to(tl.float32)[None, :]
        result = activate(acc, ACTIVATION).to(out.dtype)
        # The result is stored in two halves, to save shared memory.
        halves = tl.reshape(result, (BM, 2, BN // 2))
        left, right = tl.split(tl.permute(halves, (0, 2, 1)))
        out.store([m, n], left)
        out.store([m, n + BN // 2], right)


def _tma_can_address(x: Tensor) -> bool:
    is_row_major = x.stride(1) == 1 and x.stride(0) >= x.shape[1]
    return is_row_major and x.stride(0) * x.itemsize % 16 == 0 and x.data_ptr() % 16 == 0


def _tma_descriptors(a: Tensor, b: Tensor, out: Tensor, tile: Tile) -> dict[str, TensorDescriptor] | None:
    """Returns the descriptors that `_copied_matmul` takes, or None if it does not suit these matrices."""
    b_block = [tile.k, tile.n]
    if b.stride(1) != 1:
        b = b.T
        b_block = [tile.n, tile.k]
    if not all(_tma_can_address(x) for x in (a, b, out)) or not 0 < b.nbytes <= _MAX_TMA_BYTES:
        return None
    return dict(
        a=TensorDescriptor.from_tensor(a, [tile.m, tile.k]),
        b=TensorDescriptor.from_tensor(b, b_block),
        out=TensorDescriptor.from_tensor(out, [tile.m, tile.n // 2]),
    )


def matmul_tile(batch: int, rows: int, columns: int, depth: int, itemsize: int, gpu_info: DeviceInfo) -> Tile:
    """Chooses the largest tile that leaves few multiprocessors idle. It changes with `rows` only at powers of two."""
    rows = max(16, triton.next_power_of_2(rows))
    k = 128 // itemsize

    def fills_gpu(m: int, n: int, waves: float) -> bool:
        num_programs = batch * (rows // m) * triton.cdiv(columns, n)
        return bool(columns > n // 2 and num_programs >= waves * gpu_info.multiprocessors)

    if itemsize == 4:
        return Tile(m=min(rows, 64), n=64, k=k, warps=4, stages=3)
    if gpu_info.roomy and itemsize == 2 and depth >= 2048 and fills_gpu(128, 256, waves=2):
        return Tile(m=128, n=256, k=k, warps=8, stages=4)
    if fills_gpu(128, 128, waves=1):
        # Two of these fit on a multiprocessor, so one's epilogue runs beside the other's product.
        if itemsize == 2:
            return Tile(m=128, n=128, k=k, warps=4, stages=3)
        return Tile(m=128, n=128, k=k, warps=8, stages=3, registers=128)
    if fills_gpu(64, 128, waves=0.7):
        return Tile(m=64, n=128, k=k, warps=4, stages=4)
    if fills_gpu(64, 64, waves=0.7):
        return Tile(m=64, n=64, k=k, warps=4, stages=4)
    return Tile(m=min(rows, 32), n=32, k=2 * k, warps=4, stages=4)


def matmul(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    """Multiplies [batch, rows, depth] by [batch, depth, columns]."""
    batch, rows, depth = a.shape
    columns = b.shape[2]
    gpu_info = device_info(a.device)
    out = a.new_empty(batch, rows, columns, dtype=a.dtype if a.is_floating_point() else torch.int32)
    tile = matmul_tile(batch, rows, columns, depth, a.itemsize, gpu_info)
    shared_arguments = dict(
        bias=bias,
        rows=rows,
        columns=columns,
        depth=depth,
        BM=tile.m,
        BN=tile.n,
        BK=tile.k,
        ACTIVATION=activation,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **dependent_launch(a.device),
    )

    if gpu_info.capability == 90 and batch == 1 and (tile.m, tile.n, tile.k) == (128, 128, 64):
        descriptors = _tma_descriptors(a[0], b[0], out[0], tile)
        if descriptors:
            num_programs = 2 * gpu_info.multiprocessors
            _copied_matmul[(num_programs,)](**descriptors, TRANSPOSED=b.stride(2) != 1, **shared_arguments)
            return out

    num_programs = batch * triton.cdiv(rows, tile.m) * tile.blocks(columns)
    _matmul[(num_programs,)](
        a=a,
        b=b,
        out=out,
        a_batch_stride=a.stride(0) if batch > 1 else 0,
        a_row_stride=a.stride(1),
        a_depth_stride=a.stride(2),
        b_batch_stride=b.stride(0) if batch > 1 else 0,
        b_depth_stride=b.stride(1),
        b_column_stride=b.stride(2),
        ROW_MULTIPLE=16 if a.stride(1) == 1 and rows % 16 == 0 else 1,
        EVEN_K=depth % tile.k == 0,
        maxnreg=tile.registers,
        **shared_arguments,
    )
    return out


def matmul_torch(a: Tensor, b: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    if not a.is_floating_point():
        return (a.double() @ b.double()).long().int()
    out = a @ b
    if bias is not None:
        out = out + bias
    return activate_torch(out, activation)


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return matmul(x[None], weight.T[None], bias, activation)[0]


def activated_linear_torch(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
    return matmul_torch(x, weight.T, bias, activation)
