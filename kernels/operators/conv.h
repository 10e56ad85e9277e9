// 2-D convolution on quantized, channels-last input.
#pragma once

#include "operators/elementwise_stage.h"
#include "operators/im2col.h"

namespace wb {

// Throws unless `w` matches the window, the input's channels and `output_channels`.
ImageShape get_conv_output_shape(const PackedWeights& w, const Window& window,
                                 ImageShape input_shape, int64_t output_channels);

// Whether one set of per-channel parameters dequantizes the int32 accumulators of all pixels.
// get_accumulator_dequantization returns that set.
bool has_uniform_dequantization(const PackedWeights& w, const std::vector<QParams>& sample_qparams);
DequantizationParams get_accumulator_dequantization(const PackedWeights& w);

// The destination of a convolution. Rows are pixels, across all samples.
struct ConvOutput {
  ImageShape shape;
  TypedMatrix out;  // floats, unless there is an epilogue
  bool channels_last;
  const ElementwiseStage* epilogue;  // or null; requires channels_last
  bool epilogue_reads_accumulators;  // otherwise it reads floats
  TypedMatrix residual;
};

// Whether the layer needs kKAlignment readable bytes after the end of its input.
bool requires_input_padding(const PackedWeights& w, const Window& window);

// Convolves x, which is channels-last and has one entry of `sample_qparams` per sample, in
// parallel. The k axis of `w` is [taps][channels]. A depthwise layer is packed as one
// [channels][taps] matrix; run_conv forwards it to run_depthwise_conv.
void run_conv(const PackedWeights& w, const Window& window, Images<const uint8_t> x,
              const QParams* sample_qparams, const ConvOutput& output);
void run_depthwise_conv(const PackedWeights& w, const Window& window, Images<const uint8_t> x,
                        const QParams* sample_qparams, const ConvOutput& output);

}  // namespace wb
