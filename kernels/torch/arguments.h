// Parsers for the arguments that several ops share. workbench/graph/ops/ serializes them.
#pragma once

#include "operators/elementwise_stage.h"
#include "torch/tensors.h"

namespace wb {

using OptionalTensor = std::optional<Tensor>;

constexpr int64_t kAnyOutputCount = -1;

inline PackedWeights view_linear_weights(const Tensor& packed, int64_t input_count,
                                         int64_t output_count) {
  const PackedWeights w = view_packed_weights(packed);
  require_input_size(input_count, w.k, "features");
  WB_REQUIRE((output_count == w.n || output_count == kAnyOutputCount) && w.groups == 1 &&
                 w.channels == w.k,
             "The packed weights belong to another layer: expected n=",
             output_count == kAnyOutputCount ? w.n : output_count, ", groups=1 and channels=", w.k,
             ", got n=", w.n, ", groups=", w.groups, " and channels=", w.channels, ".");
  return w;
}

// Replaces a strided `tensor` by a contiguous copy, which then owns the returned data.
inline const float* get_float_array(Tensor& tensor, int64_t expected_count, const char* name) {
  WB_REQUIRE(tensor.numel() == expected_count, name, " must have ", expected_count,
             " elements, got ", tensor.numel(), ".");
  return get_data<const float>(tensor = to_contiguous(std::move(tensor)));
}

inline const float* get_float_array(OptionalTensor& tensor, int64_t expected_count,
                                    const char* name) {
  return tensor ? get_float_array(*tensor, expected_count, name) : nullptr;
}

inline NormParams parse_norm(OptionalTensor& weight, OptionalTensor& bias, double epsilon,
                             bool subtract_mean, int64_t width) {
  return {get_float_array(weight, width, "The norm's weight"),
          get_float_array(bias, width, "The norm's bias"), float(epsilon), subtract_mean};
}

// Each activation is four values: kind, slope, min_value and max_value. An empty list means no
// activation at every index.
inline Activation parse_activation(const std::vector<double>& values, size_t index) {
  if (values.empty()) return kNoActivation;
  WB_REQUIRE(values.size() >= 4 * index + 4, "Each activation is 4 values: expected at least ",
             4 * index + 4, ", got ", values.size(), ".");
  const double* fields = &values[4 * index];
  constexpr int kMaxKind = int(ActivationKind::kHardsigmoid);
  WB_REQUIRE(fields[0] >= 0 && fields[0] <= kMaxKind, "The activation kind must be from 0 to ",
             kMaxKind, ", got ", fields[0], ".");
  return {ActivationKind(int(fields[0])), float(fields[1]), float(fields[2]), float(fields[3])};
}

}  // namespace wb
