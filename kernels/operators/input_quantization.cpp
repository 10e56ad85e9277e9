#include "operators/input_quantization.h"

#include <cmath>
#include <cstring>
#include <limits>
#include <mutex>
#include <tuple>

namespace wb {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

bool is_range_representable(QParams qparams, ValueRange range) {
  return range.min_value >= (float(-qparams.zero_point) - 0.5f) * qparams.scale &&
         range.max_value <= (float(qparams.quant_max - qparams.zero_point) + 0.5f) * qparams.scale;
}

QParams choose_qparams(const PackedWeights& w, ValueRange range) {
  const int32_t quant_max = int32_t(w.input_quant_max);
  if (!range.is_finite) return {kNan, 0, quant_max};
  if (w.input_mode == kStatic &&
      (!w.dynamic_fallback || is_range_representable(w.input_qparams, range)))
    return w.input_qparams;
  if (w.input_symmetric) {
    const float absmax = std::max(-range.min_value, range.max_value);
    return {std::max(absmax / float(quant_max / 2), kMinScale), (quant_max + 1) / 2, quant_max};
  }
  const float scale = std::max((range.max_value - range.min_value) / float(quant_max), kMinScale);
  return {scale, int32_t(std::lrint(-range.min_value / scale)), quant_max};
}

QParams compute_shared_qparams(const PackedWeights& w, Matrix<const float> x, Shape shape) {
  if (w.input_mode != kPerTensor) return w.input_qparams;
  ValueRange total_range;
  std::mutex mutex;
  parallel_for(shape.rows, shape.columns / 8, [&](Span rows) {
    ValueRange partial_range;
    w.engine.vector_kernels->update_range({x.data + rows.begin * x.stride, x.stride},
                                          {rows.size(), shape.columns}, w.input_multiplier,
                                          partial_range);
    const std::lock_guard<std::mutex> lock(mutex);
    total_range = merge_ranges(total_range, partial_range);
  });
  return choose_qparams(w, total_range);
}

bool has_same_input_quantization(const PackedWeights& a, const PackedWeights& b) {
  const auto get_input_settings = [](const PackedWeights& w) {
    return std::tuple(w.channels, w.input_mode, w.input_quant_max, w.input_symmetric,
                      w.input_qparams.scale, w.input_qparams.zero_point,
                      w.input_multiplier == nullptr, w.bits, w.group_size);
  };
  return get_input_settings(a) == get_input_settings(b) &&
         (a.input_multiplier == b.input_multiplier ||
          std::memcmp(a.input_multiplier, b.input_multiplier, sizeof(float) * a.channels) == 0);
}

QuantizedRows QuantizedRowBuffer::quantize_rows(const PackedWeights& w, Matrix<const float> x,
                                                int64_t row_count, QParams shared_qparams) {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const Matrix<uint8_t> out{quantized.data(), stride};
  if (w.input_mode == kPerRow) {
    kernels.quantize_rows(x, {row_count, w.k}, w.input_multiplier, int32_t(w.input_quant_max),
                          w.input_symmetric, out, scales.data(), zero_points.data());
    return get_rows(row_count);
  }
  std::fill_n(scales.data(), row_count, shared_qparams.scale);
  std::fill_n(zero_points.data(), row_count, shared_qparams.zero_point);
  const auto [scale, zero_point, quant_max] = shared_qparams;
  if (kernels.quantize_matrix(x, {row_count, w.k}, w.input_multiplier, scale, zero_point, quant_max,
                              out))
    return get_rows(row_count);
  // Find the rows that are not finite. A NaN scale makes their results NaN.
  for (int64_t r = 0; r < row_count; ++r)
    if (!kernels.quantize_matrix(x.at(r), {1, w.k}, w.input_multiplier, scale, zero_point,
                                 quant_max, out.at(r)))
      scales[r] = kNan;
  return get_rows(row_count);
}

}  // namespace wb
