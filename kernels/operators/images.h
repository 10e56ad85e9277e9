// Batches of images, and their quantized form.
#pragma once

#include <vector>

#include "operators/input_quantization.h"

namespace wb {

struct ImageShape {
  int64_t batch, channels, height, width;

  int64_t get_pixel_count() const { return height * width; }
  bool operator==(const ImageShape& other) const {
    return batch == other.batch && channels == other.channels && height == other.height &&
           width == other.width;
  }
};

template <class T>
struct Images {
  T* data;
  ImageShape shape;
  bool channels_last;
};

// Quantizes x as the input of `w`, writes it channels-last to `quantized`, and returns each
// sample's qparams. A sample that is not finite gets a NaN scale.
std::vector<QParams> quantize_images(const PackedWeights& w, Images<const float> x,
                                     uint8_t* quantized);

// Whether more than 1 in 512 values of any sample were clipped to the range of `qparams`. It
// samples at most about 4,096 values of each.
bool is_saturated(Images<const uint8_t> x, QParams qparams);

}  // namespace wb
