// The elementwise stage, which is both a GEMM epilogue and a standalone operator. It folds qparams,
// batch norm and the activation into the per-channel arrays of the elementwise kernels.
#pragma once

#include <atomic>
#include <cmath>
#include <limits>
#include <optional>
#include <vector>

#include "runtime/engine.h"
#include "runtime/qparams.h"

namespace wb {

constexpr Activation kNoActivation{ActivationKind::kPiecewiseLinear, 1,
                                   -std::numeric_limits<float>::infinity(),
                                   std::numeric_limits<float>::infinity()};

inline bool is_identity(const Activation& activation) {
  return activation.kind == ActivationKind::kPiecewiseLinear && activation.slope == 1 &&
         std::isinf(activation.min_value) && std::isinf(activation.max_value);
}

// In each channel, a stored value v represents (v - accumulator_offset) * scale + bias.
struct DequantizationParams {
  // Without `qparams` the stored values are floats, and the mapping is the identity.
  DequantizationParams(int64_t channels, const std::optional<ChannelQParams>& qparams);

  int64_t channels;
  std::vector<float> scale, bias;
  std::vector<int32_t> accumulator_offset;  // only for int32 values
  std::optional<int32_t> input_zero_point;  // set while the mapping is exactly that of `qparams`
};

// Computes activation(a), activation(a + b), or activation(a * b) if `multiply`. The output is
// quantized if it has qparams, and float otherwise.
class ElementwiseStage {
 public:
  ElementwiseStage(const VectorKernels& kernels, DequantizationParams a,
                   std::optional<DequantizationParams> b, bool multiply, Activation,
                   const std::optional<ChannelQParams>& output_qparams);

  // Processes one block; safe to call from several threads. Column c is channel `channel` + c,
  // unless `planar`, in which case all columns belong to `channel`. For a unary stage, b.dtype is
  // kAbsent.
  void apply_elementwise(const TypedMatrix& a, const TypedMatrix& b, Shape shape, int64_t channel,
                         bool planar, const TypedMatrix& out) const;
  // Throws if any block quantized a NaN or an infinity, which uint8 cannot represent.
  void require_finite() const;

 private:
  struct FloatPass {
    DequantizationParams a, b;
    std::vector<float> output_min, output_max;
    float slope;
    int32_t zero_point;
    bool multiply;
  };
  // Replaces a FloatPass from uint8 to uint8 where its error stays below 1/16 of the output scale.
  struct FixedPointPass {
    std::vector<int16_t> a_factor, b_factor, output_factor, output_min, output_max;
  };

  static FloatPass make_float_pass(DequantizationParams a, std::optional<DequantizationParams> b,
                                   bool multiply, Activation,
                                   const std::optional<ChannelQParams>& output_qparams);
  static std::optional<FixedPointPass> make_fixed_point_pass(const FloatPass&, bool has_b);
  void run_float_pass(const FloatPass&, const TypedMatrix& a, const TypedMatrix& b, Shape,
                      int64_t channel, bool planar, const TypedMatrix& out) const;
  void run_fixed_point_pass(const TypedMatrix& a, const TypedMatrix& b, Shape, int64_t channel,
                            bool planar, const TypedMatrix& out) const;

  const VectorKernels& kernels_;
  const Activation activation_;
  // Only a piecewise linear activation can be folded. Any other runs between two passes.
  std::vector<FloatPass> float_passes_;
  std::optional<FixedPointPass> fixed_point_pass_;
  mutable std::atomic<bool> is_finite_{true};
};

}  // namespace wb
