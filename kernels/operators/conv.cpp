// Convolution as a GEMM, with im2col applied to one block of output pixels at a time.
#include "operators/conv.h"

#include "operators/conv_output_writer.h"
#include "operators/gemm.h"

namespace wb {
namespace {

constexpr int64_t kMaxBufferedPanels = 16;  // keeps the writer's buffer in cache

// If the weights stay in cache, activation traffic dominates, so prefetch the next block's
// activations.
PrefetchSchedule schedule_next_block_prefetch(Span block, const PackedWeights& w,
                                              const QuantizedRows& a, const ConvOutput& output) {
  PrefetchSchedule prefetch_schedule;
  if (w.get_panel_count() * w.get_panel_bytes() > kMaxCachedWeightBytes) return prefetch_schedule;
  const int64_t row_count =
      std::min(block.size(), output.shape.batch * output.shape.get_pixel_count() - block.end);
  for (const TypedMatrix* matrix : {&output.out, &output.residual})
    prefetch_schedule.add_region(matrix->at(block.end, 0).data,
                                 row_count * matrix->stride * matrix->element_size());
  // A pointwise convolution reads its input in place.
  if (a.quantized.stride == w.channels && w.k == w.channels)
    prefetch_schedule.add_region(a.quantized.at(a.row_count).data, row_count * w.k);
  return prefetch_schedule;
}

void multiply_block(const PackedWeights& w, int64_t group, Span panels, const QuantizedRows& a,
                    Span block, const ConvOutput& output, const ConvOutputWriter& writer) {
  const auto get_output_channels = [&](Span columns) {
    return Span{group * w.n + columns.begin, group * w.n + columns.end};
  };
  if (output.epilogue_reads_accumulators) {
    const bool covers_all_panels = w.groups == 1 && panels.size() == w.get_panel_count();
    const PrefetchSchedule prefetch_schedule =
        covers_all_panels ? schedule_next_block_prefetch(block, w, a, output) : PrefetchSchedule{};
    return for_each_tile(
        w, group, panels, a.quantized, a.row_count, {0, w.padded_k},
        [&](Span rows, Span columns, int32_t* accumulators) {
          writer.apply_epilogue({TypedMatrix::kInt32, accumulators, kStripColumns, false},
                                {block.begin + rows.begin, block.begin + rows.end},
                                get_output_channels(columns));
        },
        prefetch_schedule);
  }
  const int64_t panel_step =
      ConvOutputWriter::is_buffered(output) ? kMaxBufferedPanels : panels.size();
  for (int64_t first_panel = panels.begin; first_panel < panels.end; first_panel += panel_step) {
    const Span panel_block{first_panel, std::min(first_panel + panel_step, panels.end)};
    writer.write_floats(
        block, get_output_channels(get_panel_columns(w, panel_block)),
        [&](Matrix<float> destination) { run_gemm(w, group, panel_block, a, destination); });
  }
}

void run_im2col_conv(const PackedWeights& w, const Window& window, Images<const uint8_t> x,
                     const QParams* sample_qparams, const ConvOutput& output) {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const ImageShape shape = output.shape;
  const int64_t pixel_count = shape.get_pixel_count(), group_inputs = x.shape.channels / w.groups;
  const int64_t total_panel_count = w.groups * w.get_panel_count();
  const bool is_pointwise = window.get_tap_count() == 1 && window.y.stride == 1 &&
                            window.x.stride == 1 && shape.height == x.shape.height &&
                            shape.width == x.shape.width;
  const int64_t max_block_rows = choose_block_rows(w.padded_k);

  const auto run_partition = [&](Span rows, ColumnPartition partition) {
    const int64_t capacity = std::min(max_block_rows, rows.size());
    QuantizedRowBuffer patches(w, capacity);
    const ConvOutputWriter writer(kernels, output, capacity, kMaxBufferedPanels * kPanelColumns);
    for (int64_t first_row = rows.begin; first_row < rows.end; first_row += max_block_rows) {
      const Span block{first_row, std::min(first_row + max_block_rows, rows.end)};
      for_each_segment(
          partition.get_panels(total_panel_count), w.get_panel_count(),
          [&](int64_t group, Span panels) {
            const Span inputs{group * group_inputs, (group + 1) * group_inputs};
            for_each_segment(block, pixel_count, [&](int64_t sample, Span pixels) {
              const int64_t row = sample * pixel_count + pixels.begin - first_row;
              if (!output.epilogue_reads_accumulators) {
                std::fill_n(&patches.scales[row], pixels.size(), sample_qparams[sample].scale);
                std::fill_n(&patches.zero_points[row], pixels.size(),
                            sample_qparams[sample].zero_point);
              }
              if (!is_pointwise)
                PatchReader(window, x, sample)
                    .im2col(kernels, pixels, inputs, uint8_t(sample_qparams[sample].zero_point),
                            {&patches.quantized[row * patches.stride], patches.stride});
            });
            QuantizedRows a = patches.get_rows(block.size());
            if (is_pointwise)
              a.quantized =
                  Matrix<const uint8_t>{x.data, x.shape.channels}.at(first_row, inputs.begin);
            multiply_block(w, group, panels, a, block, output, writer);
          });
    }
  };
  parallel_for_gemm(shape.batch * pixel_count, total_panel_count, w.padded_k, run_partition);
}

bool is_depthwise(const PackedWeights& w, const Window& window) {
  return w.groups * w.k != window.get_tap_count() * w.channels;
}

}  // namespace

bool requires_input_padding(const PackedWeights& w, const Window& window) {
  if (is_depthwise(w, window)) return false;
  const int64_t group_channels = w.channels / w.groups;
  return window.get_tap_count() == 1 ? group_channels % kKAlignment != 0
                                     : group_channels < kKAlignment;
}

ImageShape get_conv_output_shape(const PackedWeights& w, const Window& window,
                                 ImageShape input_shape, int64_t output_channels) {
  require_input_size(input_shape.channels, w.channels, "channels");
  const bool has_depthwise_layout =
      w.k == window.get_tap_count() && w.n == w.channels && w.groups == 1;
  WB_REQUIRE(
      output_channels == w.get_output_count() && w.input_mode != kFloatInput &&
          (has_depthwise_layout || !is_depthwise(w, window)),
      "The packed weights belong to another layer: expected a convolution with quantized input, ",
      output_channels, " output channels and ", window.get_tap_count(),
      " taps, got groups=", w.groups, ", n=", w.n, ", k=", w.k, " and input_mode=", w.input_mode,
      ".");
  return window.get_output_shape(input_shape, output_channels);
}

bool has_uniform_dequantization(const PackedWeights& w,
                                const std::vector<QParams>& sample_qparams) {
  return w.input_mode == kStatic && !w.zero_points && w.padded_k <= kMaxK &&
         std::all_of(sample_qparams.begin(), sample_qparams.end(), [&](QParams qparams) {
           return qparams.scale == w.input_qparams.scale &&
                  qparams.zero_point == w.input_qparams.zero_point;
         });
}

DequantizationParams get_accumulator_dequantization(const PackedWeights& w) {
  DequantizationParams params(w.get_output_count(), std::nullopt);
  params.accumulator_offset.resize(params.scale.size());
  const QParams input = w.input_qparams;
  for (int64_t group = 0; group < w.groups; ++group) {
    const int64_t packed_offset = group * w.padded_n, output_offset = group * w.n;
    std::copy_n(w.bias + packed_offset, w.n, &params.bias[output_offset]);
    std::transform(w.scales + packed_offset, w.scales + packed_offset + w.n,
                   &params.scale[output_offset], [=](float scale) { return input.scale * scale; });
    std::transform(w.weight_sums + packed_offset, w.weight_sums + packed_offset + w.n,
                   &params.accumulator_offset[output_offset],
                   [=](int32_t sum) { return input.zero_point * sum; });
  }
  return params;
}

void run_conv(const PackedWeights& w, const Window& window, Images<const uint8_t> x,
              const QParams* sample_qparams, const ConvOutput& output) {
  (is_depthwise(w, window) ? run_depthwise_conv : run_im2col_conv)(w, window, x, sample_qparams,
                                                                   output);
}

}  // namespace wb
