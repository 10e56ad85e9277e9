"""Row-wise quantization of a linear layer's input, fused with the preceding norm or activation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from workbench.engines.cuda.kernels.functions import (
    NO_FMA_OPTIONS,
    SIGNED_OFFSET,
    apply_activation,
    compute_qparams,
    get_activation_arguments,
    get_float_pointer,
    get_scheme_arguments,
    has_same_input_quantization,
    quantize_values,
    replace_nan_with_infinity,
)
from workbench.engines.cuda.layout import MAX_ROW_LENGTH, MatrixSpec
from workbench.engines.cuda.tiles import round_up_to_power_of_two

ELEMENTS_PER_PROGRAM = 2048
ELEMENTS_PER_WARP = 512


class Prologue(NamedTuple):
    """norm(activation(x) * gate). Every part is optional, and `output` receives the result."""

    activation: Sequence[float] = ()
    gate: Tensor | None = None
    norm_kind: str = "none"  # or "layer", or "rms"
    norm_weight: Tensor | None = None
    norm_bias: Tensor | None = None
    epsilon: float = 0.0
    output: Tensor | None = None


class GemmInput(NamedTuple):
    """A GEMM's input. Each sibling layer has a slot of rows, unless it shares the first slot."""

    values: Tensor  # [slot_count * row_count, k]: int8, or floats for a weight-only layer
    qparams: Tensor | None  # float32 [slot_count * row_count, 2]: scale and zero point


@triton.jit
def _quantize_and_store(
    x: tl.tensor,
    row: tl.tensor,
    row_mask: tl.tensor,
    packed: tl.tensor,
    multiplier_offset: tl.tensor,
    values: tl.tensor,
    qparams: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    padded_width: tl.tensor,
    QUANT_MODE: tl.constexpr,
    QUANT_MAX: tl.constexpr,
) -> None:
    mask = column < width
    x = tl.where(
        mask, x * tl.load(get_float_pointer(packed, multiplier_offset) + column, mask), 0.0
    )
    if QUANT_MODE != "float":
        negative_absmax = tl.max(-x, 1, keep_dims=True)
        positive_absmax = tl.max(replace_nan_with_infinity(x), 1, keep_dims=True)
        scale, zero_point = compute_qparams(
            negative_absmax, positive_absmax, packed, QUANT_MODE, QUANT_MAX
        )
        tl.store(qparams + 2 * row, scale, row_mask)
        tl.store(qparams + 2 * row + 1, zero_point - SIGNED_OFFSET, row_mask)
        x = tl.where(mask, quantize_values(x, scale, zero_point, QUANT_MAX), 0)
    tl.store(values + row * padded_width + column, x, row_mask & (column < padded_width))


@triton.jit(do_not_specialize=["row_count"])
def prepare_rows_kernel(
    source: tl.tensor,
    gate: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    prologue_output: tl.tensor,
    values: tl.tensor,
    qparams: tl.tensor,
    first_packed: tl.tensor,
    second_packed: tl.tensor,
    third_packed: tl.tensor,
    first_multiplier_offset: tl.tensor,
    second_multiplier_offset: tl.tensor,
    third_multiplier_offset: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    padded_width: tl.tensor,
    source_stride: tl.tensor,
    gate_stride: tl.tensor,
    epsilon: tl.tensor,
    slope: tl.tensor,
    min_value: tl.tensor,
    max_value: tl.tensor,
    ACTIVATION: tl.constexpr,
    NORM_KIND: tl.constexpr,
    QUANT_MODE: tl.constexpr,
    QUANT_MAX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    row_mask = row < row_count
    mask = row_mask & (column < width)
    x = tl.load(source + row * source_stride + column, mask, 0.0).to(tl.float32)
    x = apply_activation(x, slope, min_value, max_value, ACTIVATION)
    if gate is not None:
        x *= tl.load(gate + row * gate_stride + column, mask, 0.0).to(tl.float32)
    if NORM_KIND != "none":
        if NORM_KIND == "layer":
            x -= tl.sum(tl.where(mask, x, 0.0), 1, keep_dims=True) / width
        x = tl.where(mask, x, 0.0)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + epsilon)
        if norm_weight is not None:
            x *= tl.load(norm_weight + column, column < width).to(tl.float32)
        if norm_bias is not None:
            x += tl.load(norm_bias + column, column < width).to(tl.float32)
    if prologue_output is not None:
        tl.store(prologue_output + row * width + column, x, mask)

    _quantize_and_store(
        x,
        row,
        row_mask,
        first_packed,
        first_multiplier_offset,
        values,
        qparams,
        column,
        width,
        padded_width,
        QUANT_MODE,
        QUANT_MAX,
    )
    for slot in tl.static_range(1, 1 + (second_packed is not None) + (third_packed is not None)):
        packed = second_packed if slot == 1 else third_packed
        multiplier_offset = second_multiplier_offset if slot == 1 else third_multiplier_offset
        if not has_same_input_quantization(first_packed, packed):
            row_in_slot = row + slot * row_count.to(tl.int64)
            _quantize_and_store(
                x,
                row_in_slot,
                row_mask,
                packed,
                multiplier_offset,
                values,
                qparams,
                column,
                width,
                padded_width,
                QUANT_MODE,
                QUANT_MAX,
            )


def prepare_rows(
    x: Tensor, layers: Sequence[tuple[Tensor, MatrixSpec]], prologue: Prologue
) -> GemmInput:
    """Prepare the input of up to three sibling `layers`. `x` and the gate have contiguous rows."""
    (row_count, width), spec = x.shape, layers[0][1]
    total_row_count = len(layers) * row_count
    if spec.is_weight_only:
        dtype = torch.float32 if x.dtype == torch.float64 else x.dtype
        gemm_input = GemmInput(
            x.new_empty(total_row_count, spec.padded_tap_length, dtype=dtype), None
        )
    else:
        qparams = x.new_empty(total_row_count, 2, dtype=torch.float32)
        gemm_input = GemmInput(
            x.new_empty(total_row_count, spec.padded_tap_length, dtype=torch.int8), qparams
        )
    block_columns = min(round_up_to_power_of_two(spec.padded_tap_length), MAX_ROW_LENGTH)
    rows_per_program = max(ELEMENTS_PER_PROGRAM // block_columns, 1)
    absent_siblings = [None] * (3 - len(layers))
    grid = -(-row_count // rows_per_program), -(-spec.padded_tap_length // block_columns)
    prepare_rows_kernel[grid](
        x,
        prologue.gate,
        prologue.norm_weight,
        prologue.norm_bias,
        prologue.output,
        *gemm_input,
        *(packed for packed, _ in layers),
        *absent_siblings,
        *(layer_spec.offsets.input_multiplier for _, layer_spec in layers),
        *absent_siblings,
        row_count,
        width,
        spec.padded_tap_length,
        x.stride(0),
        None if prologue.gate is None else prologue.gate.stride(0),
        prologue.epsilon,
        **get_activation_arguments(prologue.activation),
        **get_scheme_arguments(spec.scheme),
        NORM_KIND=prologue.norm_kind,
        BLOCK_ROWS=rows_per_program,
        BLOCK_COLUMNS=block_columns,
        num_warps=min(
            rows_per_program * block_columns // ELEMENTS_PER_WARP,
            32 if block_columns == MAX_ROW_LENGTH else 16,
        ),
        **NO_FMA_OPTIONS,
    )
    return gemm_input
