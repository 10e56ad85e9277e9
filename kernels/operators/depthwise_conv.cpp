// The depthwise convolution driver. It processes one block of pixels and channels at a time.
#include <cstring>
#include <numeric>

#include "operators/conv_output_writer.h"

namespace wb {
namespace {

constexpr int64_t kBlockPixels = 128, kBlockChannels = 64;  // a block fits in the L1 cache

// The input positions that a span of outputs reads along one axis. Tap t of output i reads
// positions[i * output_step + t * tap_step].
struct ReceptiveField {
  ReceptiveField(const WindowAxis& axis, Span outputs) {
    const int64_t unit = std::gcd(axis.stride, axis.dilation);
    const int64_t first = axis.get_input_position(outputs.begin, 0);
    const int64_t dense_count =
        (axis.get_input_position(outputs.end - 1, axis.kernel - 1) - first) / unit + 1;
    const bool has_overlap = dense_count <= axis.kernel * outputs.size();
    output_step = has_overlap ? axis.stride / unit : 1;
    tap_step = has_overlap ? axis.dilation / unit : outputs.size();
    positions.resize(has_overlap ? dense_count : axis.kernel * outputs.size());
    for (int64_t i = 0; i < size(); ++i)
      positions[i] = has_overlap
                         ? first + i * unit
                         : axis.get_input_position(outputs.begin + i % tap_step, i / tap_step);
  }

  int64_t size() const { return int64_t(positions.size()); }

  std::vector<int64_t> positions;
  int64_t output_step, tap_step;
};

// Returns the axis whose taps are pairs of adjacent taps of x. With an odd kernel size, the last
// tap is paired with a weight of 0.
WindowAxis pair_taps(WindowAxis x) {
  return {ceil_div(x.kernel, 2), x.stride, 2 * x.dilation, x.padding_before, x.padding_after};
}

Buffer<int32_t> pack_tap_pairs(const PackedWeights& w, const Window& window) {
  const int64_t pairs_per_row = pair_taps(window.x).kernel;
  Buffer<int32_t> pairs(window.y.kernel * pairs_per_row * w.padded_n);
  std::fill_n(pairs.data(), window.y.kernel * pairs_per_row * w.padded_n, 0);
  for (int64_t tap = 0; tap < w.k; ++tap) {
    const int64_t y = tap / window.x.kernel, x = tap % window.x.kernel;
    int32_t* row = &pairs[(y * pairs_per_row + x / 2) * w.padded_n];
    for (int64_t first_channel = 0; first_channel < w.padded_n; first_channel += kPanelColumns) {
      uint32_t words[kPanelColumns];  // 32-bit words, so that the loops vectorize
      std::memcpy(words,
                  w.get_panel(0, first_channel / kPanelColumns) + tap / 4 * 4 * kPanelColumns,
                  sizeof words);
      for (uint32_t& word : words) word = uint32_t(int32_t(word << (24 - tap % 4 * 8)) >> 24);
      for (int c = 0; w.zero_points && c < kPanelColumns; ++c)
        words[c] -= w.zero_points[first_channel + c];
      for (int c = 0; c < kPanelColumns; ++c)
        row[first_channel + c] |= int32_t((words[c] & 0xffff) << x % 2 * 16);
    }
  }
  return pairs;
}

// Builds the indirection buffer and offsets of each block of output pixels, reusing one thread's
// storage.
class IndirectionBuilder {
 public:
  IndirectionBuilder(const Window& window, Images<const uint8_t> x, Matrix<const int32_t> weights)
      : window_(window), x_(x), weights_(weights), padding_(x.shape.channels) {}

  DepthwiseArgs build_args(int64_t sample, uint8_t zero_point, Span rows, Span columns) {
    if (padding_[0] != zero_point) std::fill(padding_.begin(), padding_.end(), zero_point);
    const WindowAxis paired_axis = pair_taps(window_.x);
    const ReceptiveField y_field(window_.y, rows), x_field(paired_axis, columns);
    const int64_t pixel_pair_count = y_field.size() * x_field.size();
    const int64_t output_count = rows.size() * columns.size();
    const ImageShape shape = x_.shape;
    indirection_.resize(2 * pixel_pair_count);
    const uint8_t** pixel = indirection_.data();
    for (const int64_t y : y_field.positions) {
      const bool is_inside = y >= 0 && y < shape.height;
      const uint8_t* input_row =
          x_.data + (sample * shape.height + (is_inside ? y : 0)) * shape.width * shape.channels;
      for (const int64_t first_x : x_field.positions)
        for (const int64_t x : {first_x, first_x + window_.x.dilation})
          *pixel++ = is_inside && x >= 0 && x < shape.width ? input_row + x * shape.channels
                                                            : padding_.data();
    }
    const auto fill_offsets = [&](std::vector<int32_t>& table, Shape shape, int64_t y_step,
                                  int64_t x_step) {
      table.assign(round_up(shape.rows * shape.columns, kDepthwiseOutputTile), 0);
      for (int64_t y = 0; y < shape.rows; ++y)
        for (int64_t x = 0; x < shape.columns; ++x)
          table[y * shape.columns + x] =
              int32_t((y * y_step * x_field.size() + x * x_step) * kPanelColumns);
    };
    fill_offsets(output_offsets_, {rows.size(), columns.size()}, y_field.output_step,
                 x_field.output_step);
    fill_offsets(tap_offsets_, {window_.y.kernel, paired_axis.kernel}, y_field.tap_step,
                 x_field.tap_step);
    if (pixel_pair_count > scratch_capacity_)
      scratch_ = Buffer<int32_t>((scratch_capacity_ = pixel_pair_count) * kPanelColumns);
    return {indirection_.data(),
            output_offsets_.data(),
            tap_offsets_.data(),
            pixel_pair_count,
            output_count,
            window_.y.kernel * paired_axis.kernel,
            weights_,
            scratch_.data()};
  }

 private:
  const Window& window_;
  const Images<const uint8_t> x_;
  const Matrix<const int32_t> weights_;
  std::vector<uint8_t> padding_;
  std::vector<const uint8_t*> indirection_;
  std::vector<int32_t> output_offsets_, tap_offsets_;
  Buffer<int32_t> scratch_{0};
  int64_t scratch_capacity_ = 0;
};

}  // namespace

void run_depthwise_conv(const PackedWeights& w, const Window& window, Images<const uint8_t> x,
                        const QParams* sample_qparams, const ConvOutput& output) {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  WB_REQUIRE(w.k <= kMaxK, "A depthwise kernel can have at most ", kMaxK, " taps, got ", w.k, ".");
  const Buffer<int32_t> weights = pack_tap_pairs(w, window);
  const ImageShape shape = output.shape;
  // A taller block widens fewer input pixels twice; a wider one has longer contiguous writes.
  const int64_t max_width = std::max<int64_t>(32, kBlockPixels / shape.height);
  const int64_t x_block_count = ceil_div(shape.width, max_width);
  const int64_t width = ceil_div(shape.width, x_block_count);
  const int64_t y_block_count = ceil_div(shape.height, kBlockPixels / width);
  const int64_t channel_block_count = ceil_div(w.n, kBlockChannels);
  const int64_t cycles = width * shape.height / y_block_count * (w.k + 8);

  const auto run_tasks = [&](Span tasks) {
    const Buffer<int32_t> accumulators(kBlockPixels * kBlockChannels);
    const ConvOutputWriter writer(kernels, output, kBlockPixels, kBlockChannels);
    IndirectionBuilder builder(window, x, {weights.data(), w.padded_n});
    for_each_segment(tasks, channel_block_count, [&](int64_t index, Span channel_blocks) {
      const int64_t sample = index / x_block_count / y_block_count;
      const Span rows =
          Span{0, shape.height}.get_partition(index / x_block_count % y_block_count, y_block_count);
      const Span columns = Span{0, shape.width}.get_partition(index % x_block_count, x_block_count);
      const QParams qparams = sample_qparams[sample];
      const DepthwiseArgs args =
          builder.build_args(sample, uint8_t(qparams.zero_point), rows, columns);
      float row_scales[kBlockPixels];
      int32_t row_zero_points[kBlockPixels];
      std::fill_n(row_scales, kBlockPixels, qparams.scale);
      std::fill_n(row_zero_points, kBlockPixels, qparams.zero_point);
      const int64_t contiguous_pixels = x_block_count == 1 ? args.output_count : columns.size();

      for (int64_t first_channel = channel_blocks.begin * kBlockChannels;
           first_channel < channel_blocks.end * kBlockChannels; first_channel += kBlockChannels) {
        const Span channels{first_channel, std::min(first_channel + kBlockChannels, w.n)};
        kernels.accumulate_depthwise(args, first_channel, channels.size(),
                                     {accumulators.data(), kBlockChannels});
        int64_t first_pixel = (sample * shape.height + rows.begin) * shape.width + columns.begin;
        for (int64_t output_index = 0; output_index < args.output_count;
             output_index += contiguous_pixels, first_pixel += shape.width) {
          int32_t* block_accumulators = &accumulators[output_index * kBlockChannels];
          if (output.epilogue_reads_accumulators) {
            writer.apply_epilogue({TypedMatrix::kInt32, block_accumulators, kBlockChannels, false},
                                  {first_pixel, first_pixel + contiguous_pixels}, channels);
            continue;
          }
          writer.write_floats(
              {first_pixel, first_pixel + contiguous_pixels}, channels,
              [&](Matrix<float> destination) {
                kernels.dequantize_accumulators(
                    {block_accumulators, kBlockChannels}, {contiguous_pixels, channels.size()},
                    {row_scales, row_zero_points, nullptr, w.scales + first_channel,
                     w.bias + first_channel, w.weight_sums + first_channel, nullptr},
                    destination);
              });
        }
      }
    });
  };
  parallel_for(shape.batch * y_block_count * x_block_count * channel_block_count, cycles,
               run_tasks);
}

}  // namespace wb
