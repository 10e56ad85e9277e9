// Quantization, dequantization and transposition. No FMA is allowed here: workbench/core/qparams.py
// and workbench/engines/reference.py do the same operations in the same order, and must get the
// same bits.
#pragma once

#include <math.h>

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

// Detects NaN and infinity, which minimum and maximum would hide: v - v is 0 only for a finite v.
struct FiniteCheck {
  Int32Vector nan_bits = splat(0);

  WB_INLINE void update(FloatVector v) { nan_bits = nan_bits | as_ints(v - v); }
  WB_INLINE bool is_all_finite() const { return reduce_add(as_floats(nan_bits)) == 0; }
};

template <bool Smoothed>
WB_INLINE FloatVector load_smoothed(const float* row, const float* multiplier, int64_t i,
                                    int lane_count) {
  return Smoothed ? load(row + i, lane_count) * load(multiplier + i, lane_count)
                  : load(row + i, lane_count);
}

// Uses two dependency chains, to hide the latency of the comparisons.
struct MinMaxAccumulator {
  FloatVector minima[2] = {splat(0.f), splat(0.f)}, maxima[2] = {splat(0.f), splat(0.f)};

  template <bool Smoothed>
  WB_INLINE void update(const float* row, const float* multiplier, int64_t count,
                        FiniteCheck& check) {
    const auto update_chain = [&](int chain, int64_t i, int lane_count) WB_INLINE_LAMBDA {
      const FloatVector v = load_smoothed<Smoothed>(row, multiplier, i, lane_count);
      minima[chain] = minimum(v, minima[chain]);
      maxima[chain] = maximum(v, maxima[chain]);
      check.update(v);
    };
    int64_t offset = 0;
    for (; offset + 2 * kLanes <= count; offset += 2 * kLanes) {
      update_chain(0, offset, kLanes);
      update_chain(1, offset + kLanes, kLanes);
    }
    for_each_vector(count - offset, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
      update_chain(0, offset + i, lane_count);
    });
  }
  WB_INLINE float get_min() const { return reduce_min(minimum(minima[0], minima[1])); }
  WB_INLINE float get_max() const { return reduce_max(maximum(maxima[0], maxima[1])); }
};

void update_range(Matrix<const float> x, Shape shape, const float* multiplier, ValueRange& range) {
  MinMaxAccumulator extremes{{splat(range.min_value), splat(0.f)},
                             {splat(range.max_value), splat(0.f)}};
  FiniteCheck check;
  dispatch_bool(multiplier, [&](auto smoothed) WB_INLINE_LAMBDA {
    for (int64_t r = 0; r < shape.rows; ++r)
      extremes.update<decltype(smoothed)::value>(x.at(r).data, multiplier, shape.columns, check);
  });
  range = {extremes.get_min(), extremes.get_max(), range.is_finite && check.is_all_finite()};
}

struct Quantizer {
  FloatVector inverse, lower_bound, upper_bound;
  Int32Vector zero_point;

  WB_INLINE Quantizer(float inverse_scale, int32_t zero_point_value, int32_t quant_max)
      : inverse(splat(inverse_scale)),
        lower_bound(to_floats(splat(0) - splat(zero_point_value))),
        upper_bound(splat(float(quant_max)) + lower_bound),
        zero_point(splat(zero_point_value)) {}

  WB_INLINE Int32Vector operator()(FloatVector v) const {
    return round_to_ints(minimum(maximum(v * inverse, lower_bound), upper_bound)) + zero_point;
  }
};

bool quantize_matrix(Matrix<const float> x, Shape shape, const float* multiplier, float scale,
                     int32_t zero_point, int32_t quant_max, Matrix<uint8_t> out) {
  const Quantizer quantize_vector(1.f / scale, zero_point, quant_max);
  FiniteCheck check;
  dispatch_bool(multiplier, [&](auto smoothed) WB_INLINE_LAMBDA {
    for (int64_t r = 0; r < shape.rows; ++r) {
      for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
        const FloatVector v =
            load_smoothed<decltype(smoothed)::value>(x.at(r).data, multiplier, i, lane_count);
        check.update(v);
        store_bytes(out.at(r, i).data, quantize_vector(v), lane_count);
      });
    }
  });
  return check.is_all_finite();
}

void quantize_rows(Matrix<const float> x, Shape shape, const float* multiplier, int32_t quant_max,
                   bool symmetric, Matrix<uint8_t> out, float* scales, int32_t* zero_points) {
  // Rows that fit in the L1 cache are processed as a batch, with one lane per row in the divisions.
  const int64_t max_batch_rows = scalar_min<int64_t>(4096 / shape.columns + 1, kLanes);
  dispatch_bool(multiplier, [&](auto smoothed) WB_INLINE_LAMBDA {
    constexpr bool Smoothed = decltype(smoothed)::value;
    for (int64_t first_row = 0; first_row < shape.rows; first_row += max_batch_rows) {
      const int row_count = int(scalar_min(max_batch_rows, shape.rows - first_row));
      float row_minima[kLanes] = {}, row_maxima[kLanes] = {}, inverse_scales[kLanes];
      int32_t row_zero_points[kLanes];
      FiniteCheck check;
      for (int r = 0; r < row_count; ++r) {
        MinMaxAccumulator extremes;
        extremes.update<Smoothed>(x.at(first_row + r).data, multiplier, shape.columns, check);
        row_minima[r] = extremes.get_min();
        row_maxima[r] = extremes.get_max();
      }
      const FloatVector negated_min = splat(0.f) - load(row_minima), max_value = load(row_maxima);
      const FloatVector scale =
          maximum(symmetric ? maximum(negated_min, max_value) / splat(float(quant_max / 2))
                            : (max_value + negated_min) / splat(float(quant_max)),
                  splat(kMinScale));
      store(scales + first_row, scale, row_count);
      store(inverse_scales, splat(1.f) / scale);
      store(row_zero_points,
            symmetric ? splat((quant_max + 1) / 2)
                      : round_to_ints(minimum(negated_min / scale, splat(float(quant_max)))));
      for (int r = 0; r < row_count; ++r) {
        const Quantizer quantize_vector(inverse_scales[r],
                                        zero_points[first_row + r] = row_zero_points[r], quant_max);
        for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
          const FloatVector v =
              load_smoothed<Smoothed>(x.at(first_row + r).data, multiplier, i, lane_count);
          store_bytes(out.at(first_row + r, i).data, quantize_vector(v), lane_count);
        });
      }
      for (int r = check.is_all_finite() ? row_count : 0; r < row_count; ++r) {
        ValueRange range;
        update_range(x.at(first_row + r), {1, shape.columns}, multiplier, range);
        if (!range.is_finite) scales[first_row + r] = NAN;
      }
    }
  });
}

void dequantize_accumulators(Matrix<const int32_t> accumulators, Shape shape,
                             const GemmEpilogueParams& params, Matrix<float> out) {
  // Copied, because a vector store may alias them.
  const float* const row_scales = params.row_scales;
  const int32_t* const row_zero_points = params.row_zero_points;
  dispatch_bool(params.zero_points, [&](auto asymmetric) WB_INLINE_LAMBDA {
    for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
      const FloatVector scale = load(params.scales + i), bias = load(params.bias + i);
      const Int32Vector weight_sum = load(params.weight_sums + i);
      for (int64_t r = 0; r < shape.rows; ++r) {
        // Prefetch the next tile's output, so that it arrives while that tile is computed.
        prefetch(out.data, 4 * ((r + shape.rows) * out.stride + i));
        Int32Vector corrected = load(accumulators.data + r * accumulators.stride + i) -
                                splat(row_zero_points[r]) * weight_sum;
        if (asymmetric.value)
          corrected = corrected - splat(params.row_sums[r]) * load(params.zero_points + i);
        store(out.data + r * out.stride + i,
              to_floats(corrected) * (splat(row_scales[r]) * scale) + bias, lane_count);
      }
    });
  });
}

void transpose_matrix(Matrix<const float> x, Shape shape, Matrix<float> out) {
  const int64_t blocked_rows = shape.rows / kTransposeBlock * kTransposeBlock;
  const int64_t blocked_columns = shape.columns / kTransposeBlock * kTransposeBlock;
  // The inner loop walks along the rows of the matrix with the longer stride, which is the one less
  // likely to be cached.
  if (x.stride > out.stride) {
    for (int64_t r = 0; r < blocked_rows; r += kTransposeBlock)
      for (int64_t c = 0; c < blocked_columns; c += kTransposeBlock)
        transpose_block(x.data + r * x.stride + c, x.stride, out.data + c * out.stride + r,
                        out.stride);
  } else {
    for (int64_t c = 0; c < blocked_columns; c += kTransposeBlock)
      for (int64_t r = 0; r < blocked_rows; r += kTransposeBlock)
        transpose_block(x.data + r * x.stride + c, x.stride, out.data + c * out.stride + r,
                        out.stride);
  }
  for (int64_t c = blocked_columns; c < shape.columns; ++c)
    for (int64_t r = 0; r < blocked_rows; ++r)
      out.data[c * out.stride + r] = x.data[r * x.stride + c];
  for (int64_t r = blocked_rows; r < shape.rows; ++r)
    for (int64_t c = 0; c < shape.columns; ++c)
      out.data[c * out.stride + r] = x.data[r * x.stride + c];
}

}  // namespace
}  // namespace wb
