#include "operators/pooling.h"

namespace wb {
namespace {

// Calls callback(row, a pointer per tap) for `rows`, which index output pixels across samples.
template <class Callback>
void for_each_output_pixel(const Window& window, const ImageOperand& x, int64_t pixel_count,
                           Span rows, uint8_t padding_value, const Callback& callback) {
  const Images<const uint8_t> quantized{static_cast<uint8_t*>(x.images.data), x.images.shape, true};
  const std::vector<uint8_t> padding(quantized.shape.channels, padding_value);
  std::vector<const uint8_t*> indirection(window.get_tap_count());
  for_each_segment(rows, pixel_count, [&](int64_t sample, Span pixels) {
    PatchReader(window, quantized, sample)
        .for_each_window(pixels, padding.data(), indirection.data(),
                         [&](int64_t index, auto inputs) {
                           callback(sample * pixel_count + pixels.begin + index, inputs);
                         });
  });
}

}  // namespace

void run_max_pool(const VectorKernels& kernels, const Window& window, const ImageOperand& x,
                  Images<void> out) {
  const int64_t channels = out.shape.channels, pixel_count = out.shape.get_pixel_count();
  const int64_t tap_count = window.get_tap_count();
  parallel_for(out.shape.batch * pixel_count, tap_count * (channels / 32 + 1), [&](Span rows) {
    for_each_output_pixel(window, x, pixel_count, rows, 0, [&](int64_t row, auto inputs) {
      kernels.max_pool_pixels(inputs, tap_count, channels,
                              static_cast<uint8_t*>(out.data) + row * channels);
    });
  });
}

void run_average_pool(const VectorKernels& kernels, const Window& window, const ImageOperand& x,
                      const ImageOperand& out) {
  constexpr int64_t kMaxTapCount = INT32_MAX / 255;
  const ImageShape shape = out.images.shape;
  const int64_t channels = shape.channels, tap_count = window.get_tap_count();
  const int64_t zero_point = x.qparams->zero_point;
  WB_REQUIRE(tap_count <= kMaxTapCount, "A pooling window can have at most ", kMaxTapCount,
             " pixels, got ", tap_count, ".");
  DequantizationParams params(channels, x.qparams);
  for (float& scale : params.scale) scale /= float(tap_count);
  std::fill(params.bias.begin(), params.bias.end(), 0.f);
  params.accumulator_offset.assign(params.scale.size(), int32_t(tap_count * zero_point));
  const ElementwiseStage stage(kernels, std::move(params), {}, false, kNoActivation, out.qparams);
  parallel_for(
      shape.batch * shape.get_pixel_count(), tap_count * (channels / 16 + 1) + 50, [&](Span rows) {
        const Buffer<int32_t> accumulators(round_up(channels, kPanelColumns));
        for_each_output_pixel(
            window, x, shape.get_pixel_count(), rows, uint8_t(zero_point),
            [&](int64_t row, auto inputs) {
              kernels.sum_pixels(inputs, tap_count, channels, accumulators.data());
              stage.apply_elementwise({TypedMatrix::kInt32, accumulators.data(), 0, false}, {},
                                      {1, channels}, 0, false, out.as_matrix(channels).at(row, 0));
            });
      });
}

}  // namespace wb
