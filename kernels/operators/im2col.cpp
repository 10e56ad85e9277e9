#include "operators/im2col.h"

#include <cstring>

namespace wb {

ImageShape Window::get_output_shape(ImageShape input, int64_t channels) const {
  const ImageShape out{input.batch, channels, y.get_output_size(input.height),
                       x.get_output_size(input.width)};
  WB_REQUIRE(out.get_pixel_count() > 0 && input.get_pixel_count() > 0,
             "The padded input is smaller than the kernel: the input is ", input.height, " x ",
             input.width, " before padding, and the kernel is ", y.kernel, " x ", x.kernel,
             " before dilation.");
  return out;
}

void PatchReader::im2col(const VectorKernels& kernels, Span outputs, Span channels, uint8_t padding,
                         Matrix<uint8_t> out) const {
  const int64_t channel_count = channels.size(), kernel_width = window_.x.kernel;
  const bool has_contiguous_taps = channel_count == shape_.channels && window_.x.dilation == 1;
  const Span interior = window_.x.get_interior_outputs(shape_.width);
  for_each_segment(outputs, output_width_, [&](int64_t row, Span columns) {
    // All output pixels in `column_range` must have the same taps in the padding.
    const auto copy_columns = [&](Span column_range, int64_t taps_per_copy) {
      for (int64_t y = 0; column_range.size() > 0 && y < window_.y.kernel; ++y) {
        for (int64_t x = 0; x < kernel_width; x += taps_per_copy) {
          const Matrix<uint8_t> destination =
              out.at(row * output_width_ + column_range.begin - outputs.begin,
                     (y * kernel_width + x) * channel_count);
          if (const uint8_t* source = get_pixel(row, column_range.begin, y, x)) {
            kernels.copy_rows({source + channels.begin, window_.x.stride * shape_.channels},
                              {column_range.size(), taps_per_copy * channel_count}, destination);
          } else {
            for (int64_t r = 0; r < column_range.size(); ++r)
              std::memset(destination.at(r).data, padding, size_t(taps_per_copy * channel_count));
          }
        }
      }
    };
    const int64_t interior_begin = std::clamp(interior.begin, columns.begin, columns.end);
    const int64_t interior_end = std::clamp(interior.end, interior_begin, columns.end);
    for (int64_t column = columns.begin; column < interior_begin; ++column)
      copy_columns({column, column + 1}, 1);
    copy_columns({interior_begin, interior_end}, has_contiguous_taps ? kernel_width : 1);
    for (int64_t column = interior_end; column < columns.end; ++column)
      copy_columns({column, column + 1}, 1);
  });
}

}  // namespace wb
