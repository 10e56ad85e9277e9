// Quantization of a layer's input, in static, per-tensor or per-row mode.
#pragma once

#include "runtime/buffer.h"
#include "runtime/packed_weights.h"
#include "runtime/threading.h"

namespace wb {

inline ValueRange merge_ranges(ValueRange a, ValueRange b) {
  return {std::min(a.min_value, b.min_value), std::max(a.max_value, b.max_value),
          a.is_finite && b.is_finite};
}

// Whether `qparams` quantizes every value in `range` without clipping.
bool is_range_representable(QParams qparams, ValueRange range);

// Returns the qparams of an input with this range. If the range is not finite, the scale is NaN,
// and so is every result.
QParams choose_qparams(const PackedWeights& w, ValueRange range);

// Returns the qparams that all rows of x share. The result is unused in kPerRow mode.
QParams compute_shared_qparams(const PackedWeights& w, Matrix<const float> x, Shape shape);

// Whether the two layers quantize any input to the same values.
bool has_same_input_quantization(const PackedWeights& a, const PackedWeights& b);

// A block of quantized rows, each with its scale and zero point.
struct QuantizedRows {
  Matrix<const uint8_t> quantized;
  int64_t row_count;
  const float* scales;
  const int32_t* zero_points;
};

// Storage for up to `capacity` quantized rows.
struct QuantizedRowBuffer {
  QuantizedRowBuffer(const PackedWeights& w, int64_t capacity)
      // A stride of an odd number of cache lines avoids cache set conflicts between rows.
      : stride(round_up(w.padded_k + kKAlignment, 64) | 64),
        quantized(capacity * stride),
        scales(capacity),
        zero_points(capacity) {}

  QuantizedRows get_rows(int64_t row_count) const {
    return {{quantized.data(), stride}, row_count, scales.data(), zero_points.data()};
  }
  QuantizedRows quantize_rows(const PackedWeights& w, Matrix<const float> x, int64_t row_count,
                              QParams shared_qparams);

  int64_t stride;
  Buffer<uint8_t> quantized;
  Buffer<float> scales;
  Buffer<int32_t> zero_points;
};

}  // namespace wb
