"""The GEMM main loops. Each returns the accumulators of one tile."""

import triton
import triton.language as tl

from workbench.engines.cuda.kernels.functions import convert_to_biased_float


@triton.jit
def get_tile_origin(
    tile_index: tl.tensor, m: tl.tensor, n: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return the tile's first row and column. Grouping 8 rows of tiles improves L2 reuse."""
    tiles_per_group = 8 * tl.cdiv(n, BLOCK_N)
    first_tile_row = tile_index // tiles_per_group * 8
    group_height = tl.minimum(tl.cdiv(m, BLOCK_M) - first_tile_row, 8)
    first_row = (first_tile_row + tile_index % tiles_per_group % group_height) * BLOCK_M
    return first_row, tile_index % tiles_per_group // group_height * BLOCK_N


@triton.jit
def _accumulate_block(
    a: tl.tensor,
    w: tl.tensor,
    accumulators: tl.tensor,
    row_sums: tl.tensor,
    NEEDS_ROW_SUMS: tl.constexpr,
) -> tl.tensor:
    if NEEDS_ROW_SUMS:
        row_sums += tl.sum(a.to(tl.int32), 1)
    if accumulators.dtype == tl.int64:
        return accumulators + tl.dot(a, w.T, out_dtype=tl.int32), row_sums
    else:  # noqa: RET505 - Triton compiles whatever follows a return
        return tl.dot(a, w.T, accumulators, out_dtype=tl.int32), row_sums


@triton.jit
def accumulate_with_descriptors(
    quantized_input: tl.tensor,
    weights: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    k: tl.tensor,
    accumulators: tl.tensor,
    NEEDS_ROW_SUMS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    row_sums = tl.zeros([accumulators.shape[0]], tl.int32)
    for k_start in range(0, k, BLOCK_K):
        a, w = quantized_input.load([first_row, k_start]), weights.load([first_column, k_start])
        accumulators, row_sums = _accumulate_block(a, w, accumulators, row_sums, NEEDS_ROW_SUMS)
    return accumulators, row_sums


@triton.jit
def accumulate_with_pointers(
    quantized_input: tl.tensor,
    weights: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    k: tl.tensor,
    tap_length: tl.tensor,
    kernel_width: tl.tensor,
    tap_y_stride: tl.tensor,
    tap_x_stride: tl.tensor,
    accumulators: tl.tensor,
    NEEDS_ROW_SUMS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Read contiguous input rows, or with `kernel_width`, windows of `tap_length` per tap."""
    row_sums = tl.zeros([accumulators.shape[0]], tl.int32)
    for k_start in range(0, k, BLOCK_K):
        k_index = k_start + tl.arange(0, BLOCK_K)
        input_offset = k_index
        if kernel_width is not None:
            tap = k_index // tap_length
            input_offset = (
                tap // kernel_width * tap_y_stride
                + tap % kernel_width * tap_x_stride
                + k_index % tap_length
            )
            input_offset = tl.max_contiguous(tl.multiple_of(input_offset, 16), 16)
        mask = k_index[None, :] < k
        a = tl.load(quantized_input[:, None] + input_offset[None, :], row_mask[:, None] & mask, 0)
        w = tl.load(weights[:, None] + k_index[None, :], column_mask[:, None] & mask, 0)
        accumulators, row_sums = _accumulate_block(a, w, accumulators, row_sums, NEEDS_ROW_SUMS)
    return accumulators, row_sums


@triton.jit
def accumulate_depthwise(
    quantized_input: tl.tensor,
    weights: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    column: tl.tensor,
    tap_count: tl.tensor,
    kernel_width: tl.tensor,
    tap_y_stride: tl.tensor,
    tap_x_stride: tl.tensor,
    accumulators: tl.tensor,
    zero_point: tl.tensor,
) -> tl.tensor:
    """Accumulate without tensor cores, since each output reads only one input channel."""
    quantized_input = quantized_input[:, None] + column[None, :]
    mask = row_mask[:, None] & column_mask[None, :]
    for tap in range(tap_count):
        tap_offset = tap // kernel_width * tap_y_stride + tap % kernel_width * tap_x_stride
        a = tl.load(quantized_input + tap_offset, mask)
        w = tl.load(weights + tap, column_mask).to(tl.int32) - zero_point
        accumulators += a.to(tl.int32) * w[None, :]
    return accumulators


@triton.jit
def accumulate_weight_only(
    inputs: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    zero_points: tl.tensor,
    row_mask: tl.tensor,
    column_mask: tl.tensor,
    k: tl.tensor,
    scale_group_count: tl.tensor,
    accumulators: tl.tensor,
    WEIGHT_BITS: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Dequantize weights in registers. If GROUP_SIZE is None, the caller applies their scale."""
    conversion_bias: tl.constexpr = 3 << (WEIGHT_BITS - 1)
    block_n: tl.constexpr = accumulators.shape[1]
    # Warps partition the first operand. With many rows, putting the weights first avoids
    # dequantizing every weight in every warp.
    is_transposed: tl.constexpr = accumulators.shape[0] >= 64
    if is_transposed:
        accumulators = accumulators.T
    for k_start in range(0, k, BLOCK_K):
        k_index = k_start + tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(weights[:, None] + k_index, column_mask[:, None] & (k_index < k), 0)
        for half in tl.static_range(8 // WEIGHT_BITS):
            w, zero_point = convert_to_biased_float(stored, WEIGHT_BITS, 4 * half), conversion_bias
            if GROUP_SIZE is None:
                if HAS_ZERO_POINTS:
                    zero_point += tl.load(zero_points, column_mask, 0.0)[:, None]
                w -= zero_point
            else:
                scale_block = tl.arange(0, BLOCK_K // SCALE_BLOCK_SIZE)
                group = (half * k + k_start + SCALE_BLOCK_SIZE * scale_block) // GROUP_SIZE
                group_mask = column_mask[:, None] & (group < scale_group_count)[None, :]
                scale = tl.load(scales[:, None] + group[None, :], group_mask, 0.0)[:, :, None]
                if HAS_ZERO_POINTS:
                    group_zero_points = zero_points[:, None] + group[None, :]
                    zero_point += tl.load(group_zero_points, group_mask, 0.0)[:, :, None]
                w = w.reshape(block_n, BLOCK_K // SCALE_BLOCK_SIZE, SCALE_BLOCK_SIZE)
                w = tl.fma(w, scale, -zero_point * scale).reshape(block_n, BLOCK_K)
            x = tl.load(
                inputs[:, None] + (half * k + k_index), row_mask[:, None] & (k_index < k), 0.0
            )
            if is_transposed:
                accumulators = tl.dot(w.to(x.dtype), x.T, accumulators, input_precision="tf32x3")
            else:
                accumulators = tl.dot(x, w.to(x.dtype).T, accumulators, input_precision="tf32x3")
    return accumulators.T if is_transposed else accumulators
