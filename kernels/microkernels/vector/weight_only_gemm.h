// Weight-only GEMM: quantized weights times float inputs, at three instructions per weight vector.
#pragma once

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

// Calls callback(k index, vector index, weights) for Vectors vectors of columns, starting at
// `first_column`, in order of k. Each 32-bit word holds one column's next 4 or 8 weights.
template <int Bits, int Vectors, class Callback>
WB_INLINE void for_each_weight_vector(const WeightBlock& block, int first_column,
                                      const Callback& callback) {
  constexpr int kWeightsPerWord = 32 / Bits;
  const Int32Vector sign_bits = splat(int32_t(Bits == 4 ? 0x88888888 : 0x80808080));
  const int64_t k = block.k, strip_stride = kPanelsPerStrip * block.panel_stride;
  const int32_t* words[Vectors];
  WB_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const int column = first_column + v * kLanes;
    words[v] = reinterpret_cast<const int32_t*>(block.weights +
                                                column / kPanelColumns * block.panel_stride) +
               column % kPanelColumns;
  }
  for (int64_t i = 0, word_offset = 0; i < k; i += kWeightsPerWord, word_offset += kPanelColumns) {
    Int32Vector word[Vectors];
    WB_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      word[v] = load(words[v] + word_offset) ^ sign_bits;
      if (v * kLanes % kPanelColumns == 0) prefetch(words[v] + word_offset, strip_stride);
    }
    WB_UNROLL
    for (int j = 0; j < kWeightsPerWord; ++j) {
      const Int32Vector mask = splat(int32_t(((1 << Bits) - 1) << get_weight_bit_offset(Bits, j)));
      WB_UNROLL
      for (int v = 0; v < Vectors; ++v)
        callback(
            i + j, v,
            to_floats((j + 1 < kWeightsPerWord ? word[v] : shift_right(word[v], Bits)) & mask));
    }
  }
}

// Calls body(bits, vector count, first column) across a block. The first two are Constant values.
template <class Body>
WB_INLINE void for_each_column_tile(const WeightBlock& block, const Body& body) {
  dispatch_bool(block.bits == 4, [&](auto is_4_bit) WB_INLINE_LAMBDA {
    const int vector_count = block.panel_count * kPanelColumns / kLanes;
    for (int first_vector = 0; first_vector < vector_count; first_vector += kGemmVectors) {
      dispatch_constant<kGemmVectors>(
          vector_count - first_vector, [&](auto count) WB_INLINE_LAMBDA {
            body(Constant < decltype(is_4_bit)::value ? 4 : 8 > {}, count, first_vector * kLanes);
          });
    }
  });
}

// Removes the unsigned offset from one vector of products, scales it and adds it to the output.
struct ColumnScaler {
  FloatVector scale, negated_offset;

  WB_INLINE ColumnScaler(const WeightBlock& block, int column)
      : scale(load(block.scales + column)),
        negated_offset(
            to_floats(splat(-(1 << (block.bits - 1))) -
                      (block.zero_points ? load(block.zero_points + column) : splat(0)))) {
    prefetch(block.scales + column, kStripColumns * sizeof(float));
    if (block.zero_points) prefetch(block.zero_points + column, kStripColumns * sizeof(int32_t));
  }

  WB_INLINE void accumulate(FloatVector products, float input_sum, float* out) const {
    store(out, fma(fma(negated_offset, splat(input_sum), products), scale, load(out)));
  }
};

void unpack_weights(const WeightBlock& block, float* out) {
  for_each_column_tile(block, [&](auto bits, auto vector_count, int first_column) {
    for_each_weight_vector<decltype(bits)::value, decltype(vector_count)::value>(
        block, first_column, [=](int64_t i, int v, FloatVector weights) WB_INLINE_LAMBDA {
          store(out + i * kStripColumns + first_column + v * kLanes, weights);
        });
  });
}

void accumulate_scaled(const float* products, int64_t row_count, const WeightBlock& block,
                       float* out) {
  const float* input_sums = block.input_sums;
  for (int column = 0; column < block.panel_count * kPanelColumns; column += kLanes) {
    const ColumnScaler scaler(block, column);
    for (int64_t r = 0; r < row_count; ++r)
      scaler.accumulate(load(products + r * kStripColumns + column), input_sums[r],
                        out + r * kStripColumns + column);
  }
}

template <int Rows, int Bits, int Vectors>
void compute_weight_only_tile(Matrix<const float> x, const WeightBlock& block, int first_column,
                              float* out) {
  FloatVector accumulators[Rows][Vectors];
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    WB_UNROLL
    for (int v = 0; v < Vectors; ++v) accumulators[r][v] = splat(0.f);
  }
  for_each_weight_vector<Bits, Vectors>(
      block, first_column, [&](int64_t i, int v, FloatVector weights) WB_INLINE_LAMBDA {
        WB_UNROLL
        for (int r = 0; r < Rows; ++r)
          accumulators[r][v] = fma(splat(x.data[r * x.stride + i]), weights, accumulators[r][v]);
      });
  WB_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const ColumnScaler scaler(block, first_column + v * kLanes);
    WB_UNROLL
    for (int r = 0; r < Rows; ++r)
      scaler.accumulate(accumulators[r][v], block.input_sums[r],
                        out + r * kStripColumns + first_column + v * kLanes);
  }
}

void compute_weight_only_gemm(Matrix<const float> x, int row_count, const WeightBlock& block,
                              float* out) {
  // A single row leaves registers for twice as many columns, which hides the latency of the FMAs.
  constexpr int kSingleRowVectors = scalar_min(2 * kGemmVectors, kStripColumns / kLanes);
  if (row_count == 1 && block.panel_count == kPanelsPerStrip) {
    for (int first_column = 0; first_column < kStripColumns;
         first_column += kSingleRowVectors * kLanes)
      (block.bits == 4
           ? compute_weight_only_tile<1, 4, kSingleRowVectors>
           : compute_weight_only_tile<1, 8, kSingleRowVectors>)(x, block, first_column, out);
    return;
  }
  for_each_column_tile(block, [&](auto bits, auto vector_count, int first_column) {
    constexpr int Bits = decltype(bits)::value, Vectors = decltype(vector_count)::value;
    dispatch_constant<kMaxWeightOnlyRows>(row_count, [&](auto count) {
      compute_weight_only_tile<decltype(count)::value, Bits, Vectors>(x, block, first_column, out);
    });
  });
}

}  // namespace
}  // namespace wb
