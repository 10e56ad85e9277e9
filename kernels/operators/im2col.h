// Convolution and pooling windows over quantized images.
#pragma once

#include "operators/images.h"

namespace wb {

// One axis of a convolution or pooling window.
struct WindowAxis {
  int64_t kernel, stride, dilation, padding_before, padding_after;

  int64_t get_output_size(int64_t input_size) const {
    const int64_t last_start =
        input_size + padding_before + padding_after - dilation * (kernel - 1) - 1;
    return last_start < 0 ? 0 : last_start / stride + 1;
  }
  // The smallest input size that gives `output_size`.
  int64_t get_input_size(int64_t output_size) const {
    return get_input_position(output_size - 1, kernel - 1) + 1 - padding_after;
  }
  int64_t get_input_position(int64_t output, int64_t tap) const {
    return output * stride - padding_before + tap * dilation;
  }
  // The outputs for which no tap lies in the padding.
  Span get_interior_outputs(int64_t input_size) const {
    return {ceil_div(padding_before, stride),
            WindowAxis{kernel, stride, dilation, padding_before, 0}.get_output_size(input_size)};
  }
};

struct Window {
  int64_t get_tap_count() const { return y.kernel * x.kernel; }
  ImageShape get_output_shape(ImageShape input, int64_t channels) const;

  WindowAxis y, x;
};

// Reads the input patches of one channels-last sample.
class PatchReader {
 public:
  PatchReader(const Window& window, Images<const uint8_t> x, int64_t sample)
      : window_(window),
        shape_(x.shape),
        image_(x.data + sample * x.shape.get_pixel_count() * x.shape.channels),
        output_width_(window.x.get_output_size(x.shape.width)) {}

  // Writes one [taps][channels] row for each output pixel in `outputs`. Taps outside the image get
  // the value `padding`. It may access up to 15 bytes past the end of a row.
  void im2col(const VectorKernels&, Span outputs, Span channels, uint8_t padding,
              Matrix<uint8_t>) const;

  // Calls callback(index, pixels) for each output pixel. `pixels` is an indirection buffer with one
  // pointer per tap, which is `padding` for a tap outside the image.
  template <class Callback>
  void for_each_window(Span outputs, const uint8_t* padding, const uint8_t** pixels,
                       const Callback& callback) const {
    const Span interior = window_.x.get_interior_outputs(shape_.width);
    const int64_t tap_count = window_.get_tap_count();
    const int64_t pixel_stride = window_.x.stride * shape_.channels;
    int64_t index = 0;
    for_each_segment(outputs, output_width_, [&](int64_t row, Span columns) {
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        if (column > std::max(columns.begin, interior.begin) && column < interior.end) {
          for (int64_t tap = 0; tap < tap_count; ++tap)
            pixels[tap] += pixels[tap] == padding ? 0 : pixel_stride;
        } else {
          for (int64_t y = 0, tap = 0; y < window_.y.kernel; ++y)
            for (int64_t x = 0; x < window_.x.kernel; ++x, ++tap)
              if (!(pixels[tap] = get_pixel(row, column, y, x))) pixels[tap] = padding;
        }
        callback(index++, pixels);
      }
    });
  }

 private:
  // Null where the tap lies in the padding.
  const uint8_t* get_pixel(int64_t row, int64_t column, int64_t tap_y, int64_t tap_x) const {
    const int64_t y = window_.y.get_input_position(row, tap_y);
    const int64_t x = window_.x.get_input_position(column, tap_x);
    if (y < 0 || y >= shape_.height || x < 0 || x >= shape_.width) return nullptr;
    return image_ + (y * shape_.width + x) * shape_.channels;
  }

  const Window window_;
  const ImageShape shape_;
  const uint8_t* image_;
  const int64_t output_width_;
};

}  // namespace wb
