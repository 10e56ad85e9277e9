// Add, multiply, concatenation, nearest upsampling and requantization, on quantized or float
// images.
#pragma once

#include "operators/elementwise_stage.h"
#include "operators/images.h"

namespace wb {

// uint8 images if `qparams` is set, otherwise float32.
struct ImageOperand {
  Images<void> images;
  std::optional<ChannelQParams> qparams;

  TypedMatrix as_matrix(int64_t stride) const {
    return {qparams ? TypedMatrix::kUint8 : TypedMatrix::kFloat32, images.data, stride, false};
  }
};

// An operand that is upsampled by integer factors, and then broadcast along each axis of size 1.
struct UpsampledOperand : ImageOperand {
  int64_t y_factor, x_factor;
};

// A range of output channels: activation(a), activation(a + b), or activation(a * b) if `multiply`.
struct Segment {
  UpsampledOperand a;
  std::optional<UpsampledOperand> b;
  bool multiply;
  Activation activation;
  int64_t channels;
  std::optional<ChannelQParams> qparams;  // of these output channels; empty for a float output
  // Folded batch norm, per channel, or null. It applies to `a`, and requires that there is no `b`.
  const float *norm_scale = nullptr, *norm_bias = nullptr;
};

// Computes the segments and concatenates them along the channel axis, in parallel. All operands
// must have the memory format of `out`. Throws if it quantizes a NaN or an infinity.
void assemble_segments(const VectorKernels& kernels, const std::vector<Segment>& segments,
                       Images<void> out);

}  // namespace wb
