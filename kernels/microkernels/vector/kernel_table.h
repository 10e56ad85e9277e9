// Instantiates the vector kernels for one instruction set. Before including this file, define
// these in wb's unnamed namespace:
// - kLanes (a divisor of 16), kGemmVectors (vectors per row of a float GEMM tile), kTransposeBlock.
// - FloatVector, with + - * /, splat, load and store (both with a lane count), minimum, maximum,
//   fma (always fused), mul_add (fused where that is fast), select_less, reduce_min, reduce_max,
//   reduce_add, round_to_ints, as_ints and transpose_block.
// - Int32Vector, with + - * | & ^, splat, load, store, load_bytes and store_bytes (both with a lane
//   count), shift_left, shift_right, max_bytes, to_floats, as_floats, and dot_int16_pairs, which
//   accumulates the products of the int16 halves of each lane.
// - Int16Vector, of 2 * kLanes lanes, with a saturating +, -, splat_int16, splat_byte, load,
//   widen_bytes, narrow_bytes, shift_left_7, multiply_q15, minimum and maximum.
// maximum(a, b) and minimum(a, b) must return b if either operand is NaN.
#pragma once

#include "microkernels/vector/depthwise.h"
#include "microkernels/vector/elementwise.h"
#include "microkernels/vector/embedding.h"
#include "microkernels/vector/float_gemm.h"
#include "microkernels/vector/quantize.h"
#include "microkernels/vector/rnn_cells.h"
#include "microkernels/vector/rowwise.h"
#include "microkernels/vector/weight_only_gemm.h"

namespace wb {
namespace {

constexpr VectorKernels make_vector_kernels() {
  VectorKernels kernels{};
  kernels.update_range = update_range;
  kernels.quantize_matrix = quantize_matrix;
  kernels.quantize_rows = quantize_rows;
  kernels.dequantize_accumulators = dequantize_accumulators;
  kernels.transpose_matrix = transpose_matrix;
  kernels.accumulate_depthwise = accumulate_depthwise;
  kernels.accumulate_int8_row = accumulate_int8_row;
  kernels.sum_embedding_bags = sum_embedding_bags;
  kernels.compute_float_gemm = compute_float_gemm;
  kernels.unpack_weights = unpack_weights;
  kernels.accumulate_scaled = accumulate_scaled;
  kernels.compute_weight_only_gemm = compute_weight_only_gemm;
  kernels.apply_activation = apply_activation;
  kernels.add_and_normalize = add_and_normalize;
  kernels.compute_softmax = compute_softmax;
  kernels.scale_rows = scale_rows;
  kernels.apply_elementwise = apply_elementwise;
  kernels.apply_elementwise_fixed_point = apply_elementwise_fixed_point;
  kernels.copy_rows = copy_rows;
  kernels.max_pool_pixels = max_pool_pixels;
  kernels.sum_pixels = sum_pixels;
  kernels.update_lstm_state = update_lstm_state;
  kernels.update_gru_state = update_gru_state;
  return kernels;
}

}  // namespace
}  // namespace wb
