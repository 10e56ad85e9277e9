"""A batched GEMM of two int8 operands, as in a SmoothQuant checkpoint's attention."""

import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from workbench.engines.cuda import gpu, tiles
from workbench.engines.cuda.kernels import mainloops
from workbench.engines.cuda.kernels.functions import NO_FMA_OPTIONS
from workbench.engines.cuda.layout import ALIGNMENT


@triton.jit(do_not_specialize=["m"])
def compute_batched_gemm_kernel(
    a: tl.tensor,
    b: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    a_batch_stride: tl.tensor,
    a_row_stride: tl.tensor,
    b_batch_stride: tl.tensor,
    b_row_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    tile_count = tl.cdiv(m, BLOCK_M) * tl.cdiv(n, BLOCK_N)
    batch_index = (tl.program_id(0) // tile_count).to(tl.int64)
    first_row, first_column = mainloops.get_tile_origin(
        tl.program_id(0) % tile_count, m, n, BLOCK_M, BLOCK_N
    )
    row, column = first_row + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
    a += batch_index * a_batch_stride + row.to(tl.int64) * a_row_stride
    b += batch_index * b_batch_stride + column.to(tl.int64) * b_row_stride
    accumulators, _ = mainloops.accumulate_with_pointers(
        a, b, row < m, column < n, k, None, None, None, None,
        tl.zeros([BLOCK_M, BLOCK_N], tl.int32), False, BLOCK_K,
    )  # fmt: skip
    out += (batch_index * m + row[:, None]) * n + column[None, :]
    tl.store(out, accumulators, (row < m)[:, None] & (column < n)[None, :])


def _align_rows(x: Tensor) -> Tensor:
    """Pad `x` for int8 tensor cores, which read both operands along k, 16 bytes at a time."""
    if padding := -x.shape[2] % ALIGNMENT:
        x = pad(x, (0, padding))
    return x if x.stride(2) == 1 else x.contiguous()


def compute_batched_gemm(a: Tensor, b: Tensor, out: Tensor) -> None:
    a, b, (batch_size, m, n) = _align_rows(a), _align_rows(b), out.shape
    tile = tiles.choose_int8_tile(m, n, a.shape[2], batch_size, gpu.get_gpu_properties(out.device))
    compute_batched_gemm_kernel[(batch_size * -(-m // tile.block_m) * -(-n // tile.block_n),)](
        a,
        b,
        out,
        m,
        n,
        a.shape[2],
        *a.stride()[:2],
        *b.stride()[:2],
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        num_warps=tile.warp_count,
        num_stages=tile.stage_count,
        **NO_FMA_OPTIONS,
    )
