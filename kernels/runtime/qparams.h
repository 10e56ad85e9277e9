// Quantization parameters of activations. workbench/core/qparams.py is the Python counterpart.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/check.h"

namespace wb {

// value = scale * (quantized - zero_point), with quantized in [0, quant_max].
struct QParams {
  float scale;
  int32_t zero_point, quant_max;
};

// The qparams of a tensor whose channel c is multiplied by multiplier[c] before it is quantized, as
// in SmoothQuant. It does not own `multiplier`.
struct ChannelQParams : QParams {
  const float* multiplier;  // [channel_count], or null for all ones
  int64_t channel_count;

  // A tensor with one channel is broadcast, so it has the same scale for every `channel`.
  float get_channel_scale(int64_t channel) const {
    return multiplier ? scale / multiplier[channel_count == 1 ? 0 : channel] : scale;
  }

  ChannelQParams slice_channels(int64_t first_channel, int64_t count) const {
    WB_REQUIRE(first_channel >= 0 && first_channel + count <= channel_count, "The qparams cover ",
               channel_count, " channels, but the tensor needs ", count, " starting at channel ",
               first_channel, ".");
    return {
        {scale, zero_point, quant_max}, multiplier ? multiplier + first_channel : nullptr, count};
  }

  bool operator==(const ChannelQParams& other) const {
    if (zero_point != other.zero_point || quant_max != other.quant_max) return false;
    if (scale != other.scale || channel_count != other.channel_count) return false;
    if (multiplier == other.multiplier) return true;
    return multiplier && other.multiplier &&
           std::equal(multiplier, multiplier + channel_count, other.multiplier);
  }
};

}  // namespace wb
