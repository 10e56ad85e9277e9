"""The GEMM kernel of linear layers and convolutions, with its fused epilogue."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from workbench.core.window import Window
from workbench.engines.cuda import gpu, tiles
from workbench.engines.cuda.kernels import mainloops
from workbench.engines.cuda.kernels.functions import (
    NO_FMA_OPTIONS,
    apply_activation,
    get_activation_arguments,
    get_float_pointer,
    has_same_input_quantization,
)
from workbench.engines.cuda.kernels.rows import GemmInput
from workbench.engines.cuda.layout import MatrixSpec, get_section

MAX_INT32_TOTAL_K = 2**31 // 255**2  # a total, corrected for both zero points, fits int32
MAX_INT32_ACCUMULATOR_K = 2**31 // 128**2 - 1  # a sum of int8 products fits int32
DEPTHWISE_TILE = tiles.Tile(block_m=64, block_n=64, block_k=1, warp_count=8, stage_count=1)
NO_WINDOW = dict.fromkeys(
    [
        "pixel_count",
        "out_width",
        "sample_stride",
        "window_y_stride",
        "window_x_stride",
        "tap_y_stride",
        "tap_x_stride",
    ]
) | {"kernel_width": None, "tap_length": None, "channel_stride": 1}


class Epilogue(NamedTuple):
    """activation(batch_norm(y) + residual). Every part is optional."""

    activation: Sequence[float] = ()
    residual: Tensor | None = None  # with the strides of the output
    batch_norm_params: Sequence[Tensor] = ()  # mean, variance, and optionally weight and bias
    epsilon: float = 0.0


@triton.jit
def _split_in_half(x: tl.tensor) -> tl.tensor:
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _split_columns(x: tl.tensor, CHUNK_COUNT: tl.constexpr) -> tl.tensor:
    """Split `x` into CHUNK_COUNT blocks of columns: 1, 2 or 4."""
    if CHUNK_COUNT == 1:
        chunks = (x,)
    elif CHUNK_COUNT == 2:
        chunks = _split_in_half(x)
    else:
        left, right = _split_in_half(x)
        first, second = _split_in_half(left)
        third, fourth = _split_in_half(right)
        chunks = first, second, third, fourth  # type: ignore[assignment]
    return chunks


@triton.jit(do_not_specialize=["m", "slot", "out_width", "kernel_width", "scale_group_count"])
def compute_gemm_kernel(
    inputs: tl.tensor,
    qparams: tl.tensor,
    packed: tl.tensor,
    weight_descriptor: tl.tensor,
    first_sibling: tl.tensor,
    out: tl.tensor,
    residual: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weights_offset: tl.tensor,
    scales_offset: tl.tensor,
    zero_points_offset: tl.tensor,
    bias_offset: tl.tensor,
    weight_sums_offset: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,  # of one group
    out_channels: tl.tensor,
    k: tl.tensor,
    slot: tl.tensor,
    scale_group_count: tl.tensor,
    epsilon: tl.tensor,
    slope: tl.tensor,
    min_value: tl.tensor,
    max_value: tl.tensor,
    pixel_count: tl.tensor,  # this and the next nine are for convolutions
    out_width: tl.tensor,
    sample_stride: tl.tensor,
    window_y_stride: tl.tensor,
    window_x_stride: tl.tensor,
    tap_y_stride: tl.tensor,
    tap_x_stride: tl.tensor,
    kernel_width: tl.tensor,
    tap_length: tl.tensor,
    channel_stride: tl.tensor,
    MAIN_LOOP: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    WEIGHT_BITS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE_BLOCK_SIZE: tl.constexpr,
    ACCUMULATOR_DTYPE: tl.constexpr,
    TOTAL_DTYPE: tl.constexpr,
    IS_CHANNELS_FIRST: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
) -> None:
    first_row, first_column = mainloops.get_tile_origin(tl.program_id(0), m, n, BLOCK_M, BLOCK_N)
    first_channel = tl.program_id(1) * n
    row, column = first_row + tl.arange(0, BLOCK_M), first_column + tl.arange(0, BLOCK_N)
    row_mask, column_mask = row < m, column < n
    channel = first_channel + column
    weights = (packed + weights_offset).to(tl.pointer_type(tl.int8)) + channel.to(tl.int64) * k
    zero_points = get_float_pointer(packed, zero_points_offset)
    scales = get_float_pointer(packed, scales_offset)

    slot_offset = 0
    if first_sibling is not None:
        slot_offset = tl.where(has_same_input_quantization(first_sibling, packed), 0, slot * m)
    if pixel_count is None:
        input_row = slot_offset + row
        input_offset = input_row.to(tl.int64) * (k * (8 // WEIGHT_BITS))
    else:
        input_row, pixel = row // pixel_count, row % pixel_count
        input_offset = input_row.to(tl.int64) * sample_stride + tl.program_id(1) * tap_length
        y_offset = (pixel // out_width).to(tl.int64) * window_y_stride
        input_offset += y_offset + pixel % out_width * window_x_stride

    accumulators = tl.zeros([BLOCK_M, BLOCK_N], ACCUMULATOR_DTYPE)
    if MAIN_LOOP == "weight-only":
        accumulators = mainloops.accumulate_weight_only(
            inputs + input_offset, weights, scales + channel * scale_group_count,
            zero_points + channel * scale_group_count, row_mask, column_mask, k, scale_group_count,
            accumulators, WEIGHT_BITS, HAS_ZERO_POINTS, GROUP_SIZE, SCALE_BLOCK_SIZE, BLOCK_K,
        )  # fmt: skip
    elif MAIN_LOOP == "depthwise":
        weight_zero_point = (
            tl.load(zero_points + channel, column_mask, 0.0).to(tl.int32) if HAS_ZERO_POINTS else 0
        )
        accumulators = mainloops.accumulate_depthwise(
            inputs + input_offset, weights, row_mask, column_mask, column, k, kernel_width,
            tap_y_stride, tap_x_stride, accumulators, weight_zero_point,
        )  # fmt: skip
    elif MAIN_LOOP == "descriptors":
        accumulators, row_sums = mainloops.accumulate_with_descriptors(
            inputs,
            weight_descriptor,
            slot_offset + first_row,
            first_column,
            k,
            accumulators,
            HAS_ZERO_POINTS,
            BLOCK_K,
        )
    else:
        accumulators, row_sums = mainloops.accumulate_with_pointers(
            inputs + input_offset, weights, row_mask, column_mask, k, tap_length, kernel_width,
            tap_y_stride, tap_x_stride, accumulators, HAS_ZERO_POINTS, BLOCK_K,
        )  # fmt: skip

    if MAIN_LOOP != "weight-only":
        row_scale = tl.load(qparams + 2 * input_row, row_mask)[:, None]
        row_zero_point = tl.load(qparams + 2 * input_row + 1, row_mask, 0.0)
        row_zero_point = row_zero_point.to(TOTAL_DTYPE)[:, None]
    if IS_CHANNELS_FIRST:
        row_offset = input_row.to(tl.int64) * out_channels * pixel_count + pixel
    else:
        row_offset = row.to(tl.int64) * out_channels

    # Run the epilogue in chunks, or a large tile's per-column vectors would spill registers.
    chunks = _split_columns(accumulators, CHUNK_COUNT)
    for chunk_index in tl.static_range(CHUNK_COUNT):
        y = chunks[chunk_index]
        chunk_start = first_column + chunk_index * (BLOCK_N // CHUNK_COUNT)
        column = chunk_start + tl.arange(0, BLOCK_N // CHUNK_COUNT)[None, :]
        chunk_mask, channel = column < n, first_channel + column
        out_offset = row_offset[:, None] + channel.to(tl.int64) * channel_stride
        mask = row_mask[:, None] & chunk_mask
        if MAIN_LOOP != "weight-only":
            weight_sums = (packed + weight_sums_offset).to(tl.pointer_type(tl.int32))
            y = y.to(TOTAL_DTYPE) - row_zero_point * tl.load(weight_sums + channel, chunk_mask)
            if HAS_ZERO_POINTS and MAIN_LOOP != "depthwise":
                row_totals = row_sums.to(TOTAL_DTYPE)[:, None]
                y -= row_totals * tl.load(zero_points + channel, chunk_mask, 0.0).to(TOTAL_DTYPE)
        if out.dtype.element_ty != tl.int64:
            if MAIN_LOOP != "weight-only":
                y = y.to(tl.float32) * (row_scale * tl.load(scales + channel, chunk_mask))
            elif GROUP_SIZE is None:
                y *= tl.load(scales + channel, chunk_mask)
            y += tl.load(get_float_pointer(packed, bias_offset) + channel, chunk_mask)
            if mean is not None:
                factor = tl.rsqrt(
                    tl.load(variance + channel, chunk_mask, 1.0).to(tl.float32) + epsilon
                )
                if norm_weight is not None:
                    factor *= tl.load(norm_weight + channel, chunk_mask).to(tl.float32)
                y = (y - tl.load(mean + channel, chunk_mask).to(tl.float32)) * factor
                if norm_bias is not None:
                    y += tl.load(norm_bias + channel, chunk_mask).to(tl.float32)
            if residual is not None:
                y += tl.load(residual + out_offset, mask).to(tl.float32)
            y = apply_activation(y, slope, min_value, max_value, ACTIVATION)
        tl.store(out + out_offset, y, mask)


def _launch_gemm(
    gemm_input: GemmInput,
    packed: Tensor,
    spec: MatrixSpec,
    out: Tensor,
    epilogue: Epilogue,
    window_arguments: dict[str, Any],
    sibling: tuple[Tensor, int] | tuple[None, None] = (None, None),
) -> None:
    (inputs, qparams), weight_descriptor, offsets = gemm_input, None, spec.offsets
    m, k = out.numel() // spec.out_channels, spec.row_bytes
    properties = gpu.get_gpu_properties(out.device)
    batch_size = 1 if spec.is_depthwise else spec.groups
    n = spec.out_channels // batch_size
    accumulator_dtype = tl.int32 if spec.k <= MAX_INT32_ACCUMULATOR_K else tl.int64
    if spec.is_weight_only:
        main_loop, accumulator_dtype = "weight-only", tl.float32
        tile = tiles.choose_float_tile(
            m, n, k, inputs.itemsize * 8 // spec.storage_bits, properties
        )
    elif spec.is_depthwise:
        main_loop, tile = "depthwise", DEPTHWISE_TILE
    else:
        main_loop, tile = "pointers", tiles.choose_int8_tile(m, n, k, batch_size, properties)
    if tile.uses_descriptors and window_arguments is NO_WINDOW:
        main_loop, matrix = "descriptors", get_section(packed, offsets.weights, torch.int8, n, k)
        inputs = TensorDescriptor.from_tensor(inputs.view(-1, k), [tile.block_m, tile.block_k])
        weight_descriptor = TensorDescriptor.from_tensor(matrix, [tile.block_n, tile.block_k])
    compute_gemm_kernel[-(-m // tile.block_m) * -(-n // tile.block_n), batch_size](
        inputs,
        qparams,
        packed,
        weight_descriptor,
        sibling[0],
        out,
        epilogue.residual,
        *epilogue.batch_norm_params,
        *[None] * (4 - len(epilogue.batch_norm_params)),
        *offsets[:5],
        m,
        n,
        spec.out_channels,
        k,
        sibling[1],
        spec.scale_group_count,
        epilogue.epsilon,
        **get_activation_arguments(epilogue.activation),
        **window_arguments,
        MAIN_LOOP=main_loop,
        HAS_ZERO_POINTS=not spec.scheme.weight_symmetric,
        WEIGHT_BITS=spec.storage_bits,
        GROUP_SIZE=spec.scheme.group_size if spec.scale_group_count > 1 else None,
        SCALE_BLOCK_SIZE=min(spec.scale_block_size, tile.block_k),
        ACCUMULATOR_DTYPE=accumulator_dtype,
        TOTAL_DTYPE=tl.int32 if spec.k <= MAX_INT32_TOTAL_K else tl.int64,
        IS_CHANNELS_FIRST=window_arguments["channel_stride"] != 1,
        BLOCK_M=tile.block_m,
        BLOCK_N=tile.block_n,
        BLOCK_K=tile.block_k,
        CHUNK_COUNT=max(tile.block_n // 64, 1),
        num_warps=tile.warp_count,
        num_stages=tile.stage_count,
        **NO_FMA_OPTIONS,
    )


def launch_linear(
    gemm_input: GemmInput,
    packed: Tensor,
    spec: MatrixSpec,
    out: Tensor,
    epilogue: Epilogue,
    first_sibling: Tensor | None = None,
    slot: int = 0,
) -> None:
    """Write the layer's output to `out`, or its accumulators if `out` is int64."""
    sibling = (first_sibling, slot) if first_sibling is not None and slot else (None, None)
    _launch_gemm(gemm_input, packed, spec, out, epilogue, NO_WINDOW, sibling)


def launch_conv(
    gemm_input: GemmInput,
    packed: Tensor,
    spec: MatrixSpec,
    out: Tensor,
    epilogue: Epilogue,
    window: Window,
) -> None:
    """Read the windows directly from `gemm_input`, which is already padded."""
    kernel_width, stride, dilation = window.width.kernel_size, window.stride, window.dilation
    sample_stride, row_stride, pixel_stride, _ = gemm_input.values.stride()
    pixel_count = out.shape[2] * out.shape[3]
    window_arguments = {
        "pixel_count": pixel_count,
        "out_width": out.shape[3],
        "sample_stride": sample_stride,
        "window_y_stride": stride[0] * row_stride,
        "window_x_stride": stride[1] * pixel_stride,
        "tap_y_stride": dilation[0] * row_stride,
        "tap_x_stride": dilation[1] * pixel_stride,
        "kernel_width": kernel_width if spec.tap_count > 1 or spec.is_depthwise else None,
        "tap_length": spec.padded_tap_length,
        "channel_stride": pixel_count if out.is_contiguous() else 1,
    }
    _launch_gemm(gemm_input, packed, spec, out, epilogue, window_arguments)
