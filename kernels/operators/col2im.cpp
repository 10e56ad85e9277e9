#include "operators/col2im.h"

namespace wb {
namespace {

// Adds the contribution of one input row, through kernel row `tap_y`, to the output `row`.
void accumulate_row(const Window& window, int64_t groups, Matrix<const float> pixels,
                    int64_t input_width, int64_t tap_y, Matrix<float> row, int64_t width) {
  const WindowAxis& axis = window.x;
  const int64_t group_channels = row.stride / groups;
  for (int64_t tap = 0; tap < axis.kernel; ++tap) {
    const int64_t start = axis.get_input_position(0, tap);
    const int64_t x_begin = ceil_div(std::max<int64_t>(-start, 0), axis.stride);
    const int64_t x_end =
        std::min(input_width, ceil_div(std::max<int64_t>(width - start, 0), axis.stride));
    for (int64_t group = 0; group < groups; ++group) {
      const int64_t column =
          (group * window.get_tap_count() + tap_y * axis.kernel + tap) * group_channels;
      for (int64_t x = x_begin; x < x_end; ++x) {
        const float* __restrict source = pixels.at(x, column).data;
        float* __restrict destination =
            row.at(axis.get_input_position(x, tap), group * group_channels).data;
        for (int64_t c = 0; c < group_channels; ++c) destination[c] += source[c];
      }
    }
  }
}

}  // namespace

void run_col2im(const VectorKernels& kernels, const Window& window, int64_t groups,
                Images<const float> taps, const float* bias, Images<float> out) {
  const ImageShape in = taps.shape, shape = out.shape;
  const Matrix<const float> pixels{taps.data, in.channels};
  const int64_t cycles = in.width * in.channels / window.y.stride / 4;
  parallel_for(shape.batch * shape.height, cycles, [&](Span rows) {
    const Buffer<float> scratch(out.channels_last ? 0 : shape.width * shape.channels);
    for (int64_t index = rows.begin; index < rows.end; ++index) {
      const int64_t sample = index / shape.height, y = index % shape.height;
      const Matrix<float> row{
          out.channels_last ? out.data + index * shape.width * shape.channels : scratch.data(),
          shape.channels};
      std::fill_n(row.data, shape.width * shape.channels, 0.f);
      for (int64_t tap = 0; tap < window.y.kernel; ++tap) {
        const int64_t strided_y = y - window.y.get_input_position(0, tap);
        const int64_t input_y = strided_y / window.y.stride;
        if (strided_y >= 0 && strided_y % window.y.stride == 0 && input_y < in.height)
          accumulate_row(window, groups, pixels.at((sample * in.height + input_y) * in.width),
                         in.width, tap, row, shape.width);
      }
      for (int64_t x = 0; bias && x < shape.width; ++x)
        for (int64_t c = 0; c < shape.channels; ++c) row.data[x * shape.channels + c] += bias[c];
      if (out.channels_last) continue;
      float* const planes = out.data + sample * shape.channels * shape.get_pixel_count();
      kernels.transpose_matrix(row, {shape.width, shape.channels},
                               {planes + y * shape.width, shape.get_pixel_count()});
    }
  });
}

}  // namespace wb
