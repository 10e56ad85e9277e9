"""The embedding kernel, which gathers and dequantizes rows of a table."""

import triton
import triton.language as tl
from torch import Tensor

from workbench.engines.cuda.kernels.functions import (
    NO_FMA_OPTIONS,
    convert_to_biased_float,
    get_float_pointer,
)
from workbench.engines.cuda.layout import MatrixSpec
from workbench.engines.cuda.tiles import round_up_to_power_of_two

ELEMENTS_PER_PROGRAM = 1024


# Without debug=True, Triton removes the device assertion.
@triton.jit(do_not_specialize=["index_count", "table_row_count"], debug=True)
def gather_embeddings_kernel(
    indices: tl.tensor,
    packed: tl.tensor,
    out: tl.tensor,
    weights_offset: tl.tensor,
    scales_offset: tl.tensor,
    zero_points_offset: tl.tensor,
    index_count: tl.tensor,
    table_row_count: tl.tensor,
    width: tl.tensor,
    row_bytes: tl.tensor,
    group_size: tl.tensor,
    scale_group_count: tl.tensor,
    WEIGHT_BITS: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    index = tl.load(indices + row, row < index_count, 0).to(tl.int64)
    is_in_range = (index >= 0) & (index < table_row_count)
    tl.device_assert(is_in_range, "an index is out of range for this embedding")
    mask = (row < index_count) & (column < width)
    weights = (packed + weights_offset).to(tl.pointer_type(tl.int8)) + index * row_bytes
    stored = tl.load(weights + column % row_bytes, is_in_range & mask)
    values = convert_to_biased_float(stored, WEIGHT_BITS, 0)
    if WEIGHT_BITS == 4:
        values = tl.where(
            column < row_bytes, values, convert_to_biased_float(stored, WEIGHT_BITS, 4)
        )
    values -= 3 << (WEIGHT_BITS - 1)
    group = index * scale_group_count + column // group_size
    if HAS_ZERO_POINTS:
        values -= tl.load(get_float_pointer(packed, zero_points_offset) + group, is_in_range & mask)
    scale = tl.load(get_float_pointer(packed, scales_offset) + group, is_in_range & mask)
    tl.store(out + row * width + column, values * scale, mask)


def gather_embeddings(indices: Tensor, packed: Tensor, spec: MatrixSpec, out: Tensor) -> None:
    block_columns = min(round_up_to_power_of_two(spec.k), ELEMENTS_PER_PROGRAM)
    rows_per_program = ELEMENTS_PER_PROGRAM // block_columns
    gather_embeddings_kernel[-(-indices.numel() // rows_per_program), -(-spec.k // block_columns)](
        indices.contiguous(),
        packed,
        out,
        *spec.offsets[:3],
        indices.numel(),
        spec.out_channels,
        spec.k,
        spec.row_bytes,
        spec.scheme.group_size or spec.padded_tap_length,
        spec.scale_group_count,
        WEIGHT_BITS=spec.storage_bits,
        HAS_ZERO_POINTS=not spec.scheme.weight_symmetric,
        BLOCK_ROWS=rows_per_program,
        BLOCK_COLUMNS=block_columns,
        sanitize_overflow=False,
        **NO_FMA_OPTIONS,
    )
