// Row-wise float kernels: activations, normalization and softmax.
#pragma once

#include <math.h>

#include <limits>

#include "microkernels/vector/transcendental.h"

namespace wb {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

void apply_activation(Matrix<float> x, Shape shape, Activation activation,
                      Matrix<const float> gate) {
  const auto apply_function = [&](const auto& function) WB_INLINE_LAMBDA {
    dispatch_bool(gate.data, [&](auto gated) WB_INLINE_LAMBDA {
      for (int64_t r = 0; r < shape.rows; ++r) {
        float* row = x.at(r).data;
        const float* gate_row = gated.value ? gate.at(r).data : nullptr;
        for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
          const FloatVector v = function(load(row + i, lane_count));
          store(row + i, gated.value ? v * load(gate_row + i, lane_count) : v, lane_count);
        });
      }
    });
  };
  const FloatVector slope = splat(activation.slope);
  switch (activation.kind) {
    case ActivationKind::kPiecewiseLinear:
      return apply_function([&](FloatVector v) WB_INLINE_LAMBDA {
        return clamp(maximum(v * slope, v), activation.min_value, activation.max_value);
      });
    case ActivationKind::kGelu:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return gelu(v); });
    case ActivationKind::kGeluTanh:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return gelu_tanh(v); });
    case ActivationKind::kSwish:
      return apply_function([&](FloatVector v) WB_INLINE_LAMBDA { return v * sigmoid(v * slope); });
    case ActivationKind::kSigmoid:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return sigmoid(v); });
    case ActivationKind::kTanh:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return tanh(v); });
    case ActivationKind::kHardswish:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return v * hard_sigmoid(v); });
    case ActivationKind::kHardsigmoid:
      return apply_function([](FloatVector v) WB_INLINE_LAMBDA { return hard_sigmoid(v); });
  }
}

// Returns `v` in the first `lane_count` lanes and `fill_value` in the others.
WB_INLINE FloatVector fill_unused_lanes(FloatVector v, int lane_count, float fill_value) {
  static constexpr float kIndex[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return lane_count == kLanes
             ? v
             : select_less(load(kIndex), splat(float(lane_count)), v, splat(fill_value));
}

// Sums term(index, lane_count), in two dependency chains to hide the latency of the addition.
template <class Term>
WB_INLINE float sum_terms(int64_t count, const Term& term) {
  FloatVector even = splat(0.f), odd = even;
  int64_t offset = 0;
  for (; offset + 2 * kLanes <= count; offset += 2 * kLanes) {
    even = even + term(offset, kLanes);
    odd = odd + term(offset + kLanes, kLanes);
  }
  for_each_vector(count - offset, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    even = even + term(offset + i, lane_count);
  });
  return reduce_add(even + odd);
}

void add_and_normalize(const float* x, const float* addend, int64_t count, const NormParams* norm,
                       float* out) {
  const float sum = sum_terms(count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const FloatVector v =
        addend ? load(x + i, lane_count) + load(addend + i, lane_count) : load(x + i, lane_count);
    store(out + i, v, lane_count);
    return v;
  });
  if (!norm) return;
  const auto [weight, bias, epsilon, subtract_mean] = *norm;
  const FloatVector mean = splat(subtract_mean ? sum / float(count) : 0.f);
  const float sum_of_squares = sum_terms(count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const FloatVector v = fill_unused_lanes(load(out + i, lane_count) - mean, lane_count, 0);
    return v * v;
  });
  const FloatVector inverse_std = splat(1.f / sqrtf(sum_of_squares / float(count) + epsilon));
  for_each_vector(count,
                  [&, weight = weight, bias = bias](int64_t i, int lane_count) WB_INLINE_LAMBDA {
                    FloatVector v = (load(out + i, lane_count) - mean) * inverse_std;
                    if (weight) v = v * load(weight + i, lane_count);
                    store(out + i, bias ? v + load(bias + i, lane_count) : v, lane_count);
                  });
}

float compute_softmax(float* scores, int64_t count, float scale, MaskRow mask) {
  FloatVector lane_max = splat(-kInfinity);
  for_each_vector(count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    FloatVector v = load(scores + i) * splat(scale);
    if (mask.additive_mask) v = v + load(mask.additive_mask + i, lane_count);
    if (mask.boolean_mask)
      v = select_less(splat(0.f), to_floats(load_bytes(mask.boolean_mask + i, lane_count)), v,
                      splat(-kInfinity));
    store(scores + i, v = fill_unused_lanes(v, lane_count, -kInfinity));
    lane_max = maximum(v, lane_max);
  });
  const float max_score = reduce_max(lane_max);
  const FloatVector shift = splat(max_score == -kInfinity ? 0.f : max_score);
  FloatVector sum = splat(0.f);
  for (int64_t i = 0; i < count; i += kLanes) {
    // Flush negligible probabilities to 0, because subnormals would slow the next GEMM.
    const FloatVector exponent = (load(scores + i) - shift) * splat(kLog2E);
    const FloatVector v = select_less(exponent, splat(-60.f), splat(0.f), exp2(exponent));
    store(scores + i, v);
    sum = sum + v;
  }
  const float denominator = reduce_add(sum);
  return denominator == 0 ? 0 : 1 / denominator;
}

void scale_rows(Matrix<const float> x, Shape shape, const float* factors, Matrix<float> out) {
  for (int64_t r = 0; r < shape.rows; ++r) {
    const FloatVector factor = splat(factors ? factors[r] : 1.f);
    for_each_vector(shape.columns, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
      store(out.at(r, i).data, load(x.at(r, i).data, lane_count) * factor, lane_count);
    });
  }
}

}  // namespace
}  // namespace wb
