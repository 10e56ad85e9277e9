#pragma once

#include "operators/conv.h"

namespace wb {

// Writes one thread's blocks to a ConvOutput. Floats that still need the epilogue or a
// transposition go through a buffer.
class ConvOutputWriter {
 public:
  ConvOutputWriter(const VectorKernels& kernels, const ConvOutput& output, int64_t max_rows,
                   int64_t max_columns)
      : kernels_(kernels),
        output_(output),
        stride_(round_up(max_columns, kPanelColumns) | kPanelColumns),
        buffer_(is_buffered(output) ? max_rows * stride_ : 0) {}

  static bool is_buffered(const ConvOutput& output) {
    return output.epilogue ? !output.epilogue_reads_accumulators : !output.channels_last;
  }

  void apply_epilogue(const TypedMatrix& values, Span rows, Span channels) const {
    output_.epilogue->apply_elementwise(values, output_.residual.at(rows.begin, channels.begin),
                                        {rows.size(), channels.size()}, channels.begin, false,
                                        output_.out.at(rows.begin, channels.begin));
  }

  // Calls compute_block(destination), which must write the block's floats there.
  template <class ComputeBlock>
  void write_floats(Span rows, Span channels, const ComputeBlock& compute_block) const {
    float* const out = static_cast<float*>(output_.out.data);
    if (!is_buffered(output_))
      return compute_block(
          Matrix<float>{out, output_.shape.channels}.at(rows.begin, channels.begin));
    const Matrix<float> block{buffer_.data(), stride_};
    compute_block(block);
    if (output_.epilogue)
      return apply_epilogue({TypedMatrix::kFloat32, block.data, stride_, false}, rows, channels);
    const int64_t pixel_count = output_.shape.get_pixel_count();
    for_each_segment(rows, pixel_count, [&](int64_t sample, Span pixels) {
      const Matrix<float> planes{out + sample * output_.shape.channels * pixel_count, pixel_count};
      kernels_.transpose_matrix(block.at(sample * pixel_count + pixels.begin - rows.begin),
                                {pixels.size(), channels.size()},
                                planes.at(channels.begin, pixels.begin));
    });
  }

 private:
  const VectorKernels& kernels_;
  const ConvOutput& output_;
  const int64_t stride_;
  const Buffer<float> buffer_;
};

}  // namespace wb
