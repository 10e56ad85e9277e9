#include "operators/images.h"

#include <mutex>

#ifdef _WIN32
#define WB_EXPORT __declspec(dllexport)
#else
#define WB_EXPORT __attribute__((visibility("default")))
#endif

namespace wb {
namespace {

// The per-channel multiplier, repeated so that with few channels several pixels form one row and
// fill the vectors.
struct TiledMultiplier {
  TiledMultiplier(const float* channel_multiplier, int64_t channels)
      : channels(channels), pixels_per_row(channels < 64 ? 16 : 1) {
    for (int64_t i = 0; channel_multiplier && i < pixels_per_row; ++i)
      repeated.insert(repeated.end(), channel_multiplier, channel_multiplier + channels);
  }

  // Calls body(offset, shape, multiplier) to cover `pixel_count` consecutive pixels.
  template <class Body>
  void for_each_block(int64_t pixel_count, const Body& body) const {
    if (repeated.empty()) return body(0, Shape{1, pixel_count * channels}, nullptr);
    const int64_t full_row_count = pixel_count / pixels_per_row;
    body(0, Shape{full_row_count, pixels_per_row * channels}, repeated.data());
    body(full_row_count * pixels_per_row * channels,
         Shape{1, pixel_count % pixels_per_row * channels}, repeated.data());
  }

  int64_t channels, pixels_per_row;
  std::vector<float> repeated;
};

ValueRange compute_range(const PackedWeights& w, Images<const float> x,
                         const TiledMultiplier& tiled_multiplier, int64_t sample, Span pixels) {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const int64_t channels = x.shape.channels, pixel_count = x.shape.get_pixel_count();
  const float* image = x.data + sample * channels * pixel_count;
  ValueRange range;
  if (x.channels_last) {
    tiled_multiplier.for_each_block(
        pixels.size(), [&](int64_t offset, Shape shape, const float* multiplier) {
          kernels.update_range({image + pixels.begin * channels + offset, shape.columns}, shape,
                               multiplier, range);
        });
  } else if (!w.input_multiplier) {
    kernels.update_range({image + pixels.begin, pixel_count}, {channels, pixels.size()}, nullptr,
                         range);
  } else {
    for (int64_t c = 0; c < channels; ++c) {
      ValueRange plane;
      kernels.update_range({image + c * pixel_count + pixels.begin, 0}, {1, pixels.size()}, nullptr,
                           plane);
      range = merge_ranges(range, {plane.min_value * w.input_multiplier[c],
                                   plane.max_value * w.input_multiplier[c], plane.is_finite});
    }
  }
  return range;
}

thread_local int64_t dynamic_fallback_count = 0;

}  // namespace

// Called through ctypes, so that it appears in no profile or graph.
extern "C" WB_EXPORT int64_t workbench_count_dynamic_fallbacks() { return dynamic_fallback_count; }

bool is_saturated(Images<const uint8_t> x, QParams qparams) {
  constexpr int64_t kRunCount = 64, kRunLength = 64, kValuesPerSaturated = 512;
  // A zero point near either limit means that an activation bounds the values there, so values at
  // that limit are not clipped.
  constexpr int32_t kMinZeroPointMargin = 16;
  const bool checks_low = qparams.zero_point >= kMinZeroPointMargin;
  const bool checks_high = qparams.quant_max - qparams.zero_point >= kMinZeroPointMargin;
  const uint8_t quant_max = uint8_t(qparams.quant_max);
  const int64_t sample_size = x.shape.channels * x.shape.get_pixel_count();
  // An odd stride makes the runs start at different channels.
  const int64_t stride = std::max(kRunLength, sample_size / kRunCount | 1);
  for (int64_t sample = 0; sample < x.shape.batch; ++sample) {
    int64_t checked_count = 0, saturated_count = 0;
    for (int64_t start = 0; start < sample_size; start += stride) {
      const uint8_t* run = x.data + sample * sample_size + start;
      const int length = int(std::min(kRunLength, sample_size - start));
      uint8_t count = 0;
      for (int i = 0; i < length; ++i)
        count += (checks_low & (run[i] == 0)) | (checks_high & (run[i] == quant_max));
      checked_count += length;
      saturated_count += count;
    }
    if (saturated_count * kValuesPerSaturated > checked_count) return true;
  }
  return false;
}

std::vector<QParams> quantize_images(const PackedWeights& w, Images<const float> x,
                                     uint8_t* quantized) {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const int64_t channels = x.shape.channels, pixel_count = x.shape.get_pixel_count();
  const int64_t total_pixel_count = x.shape.batch * pixel_count, cycles = channels / 4 + 1;
  const TiledMultiplier tiled_multiplier(w.input_multiplier, channels);
  std::mutex mutex;

  std::vector<ValueRange> ranges(x.shape.batch);
  if (w.input_mode != kStatic || w.dynamic_fallback) {
    parallel_for(total_pixel_count, cycles, [&](Span rows) {
      for_each_segment(rows, pixel_count, [&](int64_t sample, Span pixels) {
        const ValueRange partial_range = compute_range(w, x, tiled_multiplier, sample, pixels);
        const std::lock_guard<std::mutex> lock(mutex);
        ValueRange& total_range = ranges[w.input_mode == kPerTensor ? 0 : sample];
        total_range = merge_ranges(total_range, partial_range);
      });
    });
  }
  std::vector<QParams> sample_qparams;
  for (int64_t sample = 0; sample < x.shape.batch; ++sample)
    sample_qparams.push_back(choose_qparams(w, ranges[w.input_mode == kPerTensor ? 0 : sample]));
  for (const ValueRange& range : ranges)
    dynamic_fallback_count +=
        w.dynamic_fallback && range.is_finite && !is_range_representable(w.input_qparams, range);

  std::vector<QParams> result = sample_qparams;
  const int64_t max_block_pixels = std::max<int64_t>(64, round_up(8192 / channels, 16));
  parallel_for(total_pixel_count, cycles, [&](Span rows) {
    const Buffer<float> transposed(x.channels_last ? 0 : max_block_pixels * channels);
    for_each_segment(rows, pixel_count, [&](int64_t sample, Span pixels) {
      const float* image = x.data + sample * channels * pixel_count;
      bool is_finite = true;
      for (int64_t first_pixel = pixels.begin; first_pixel < pixels.end;
           first_pixel += max_block_pixels) {
        const int64_t count = std::min(max_block_pixels, pixels.end - first_pixel);
        if (!x.channels_last)
          kernels.transpose_matrix({image + first_pixel, pixel_count}, {channels, count},
                                   {transposed.data(), channels});
        const float* source = x.channels_last ? image + first_pixel * channels : transposed.data();
        uint8_t* destination = quantized + (sample * pixel_count + first_pixel) * channels;
        tiled_multiplier.for_each_block(
            count, [&](int64_t offset, Shape shape, const float* multiplier) {
              const QParams& qparams = sample_qparams[sample];
              is_finite &= kernels.quantize_matrix(
                  {source + offset, shape.columns}, shape, multiplier, qparams.scale,
                  qparams.zero_point, qparams.quant_max, {destination + offset, shape.columns});
            });
      }
      if (is_finite) return;
      const std::lock_guard<std::mutex> lock(mutex);
      result[sample] = choose_qparams(w, {0, 0, false});
    });
  });
  return result;
}

}  // namespace wb
