#include "operators/elementwise.h"

#include <cstring>
#include <deque>

namespace wb {
namespace {

uint8_t* get_bytes(const TypedMatrix& values) { return static_cast<uint8_t*>(values.data); }

void copy_rows_exact(const VectorKernels& kernels, Matrix<const uint8_t> source, Shape shape,
                     Matrix<uint8_t> destination) {
  if (source.stride == shape.columns && destination.stride == shape.columns)
    return void(std::memcpy(destination.data, source.data, size_t(shape.rows * shape.columns)));
  if (shape.columns >= 16) return kernels.copy_rows(source, shape, destination);
  for (int64_t r = 0; r < shape.rows; ++r)
    std::copy_n(source.at(r).data, shape.columns, destination.at(r).data);
}

template <class T>
void repeat_elements(const T* source, int64_t count, int64_t repeat_count, T* destination) {
  if (repeat_count == 2) {  // the common case, written so that it vectorizes
    for (int64_t i = 0; i < count; ++i) destination[2 * i] = destination[2 * i + 1] = source[i];
  } else {
    for (int64_t i = 0; i < count; ++i)
      std::fill_n(destination + i * repeat_count, repeat_count, source[i]);
  }
}

// The unit of work, within one sample. In channels-last format it is one output line, with a matrix
// row per pixel. Otherwise it is a range of lines of one channel plane.
struct Band {
  int64_t sample, channel;
  Span lines;
};

// Reads an operand's values for a band, upsampling and broadcasting as needed.
class BandReader {
 public:
  BandReader(const VectorKernels& kernels, const UpsampledOperand& operand, Images<void> out,
             int64_t channels)
      : kernels_(kernels),
        operand_(operand),
        input_shape_(operand.images.shape),
        out_(out),
        channels_(channels) {}

  // Writes upsampled values to `buffer`. Values that need no upsampling are returned in place.
  TypedMatrix read_band(Band band, TypedMatrix buffer) const {
    const int64_t sample = input_shape_.batch == 1 ? 0 : band.sample;
    const auto get_input_line = [&](int64_t y) {
      return input_shape_.height == 1 ? 0 : y / operand_.y_factor;
    };
    const bool is_upsampled = input_shape_.width > 1 && operand_.x_factor > 1;
    const int64_t element_size = buffer.element_size();
    if (out_.channels_last) {
      TypedMatrix line = operand_.as_matrix(input_shape_.channels)
                             .at((sample * input_shape_.height + get_input_line(band.lines.begin)) *
                                     input_shape_.width,
                                 0);
      line.broadcast_columns = buffer.broadcast_columns = input_shape_.channels < channels_;
      if (input_shape_.width == 1) line.stride = 0;
      for (int64_t i = 0; is_upsampled && i < operand_.x_factor; ++i)
        copy_rows_exact(
            kernels_, {get_bytes(line), line.stride * element_size},
            {input_shape_.width, input_shape_.channels * element_size},
            {get_bytes(buffer.at(i, 0)), operand_.x_factor * buffer.stride * element_size});
      return is_upsampled ? buffer : line;
    }
    const int64_t plane =
        sample * input_shape_.channels + (input_shape_.channels == 1 ? 0 : band.channel);
    TypedMatrix lines = operand_.as_matrix(input_shape_.width).at(plane * input_shape_.height, 0);
    lines.broadcast_columns = buffer.broadcast_columns =
        input_shape_.width == 1 && out_.shape.width > 1;
    if (!is_upsampled && (input_shape_.height == 1 || operand_.y_factor == 1)) {
      if (input_shape_.height == 1) lines.stride = 0;
      return lines.at(band.lines.begin, 0);
    }
    for (int64_t y = band.lines.begin; y < band.lines.end; ++y) {
      const void* source = lines.at(get_input_line(y), 0).data;
      void* destination = buffer.at(y - band.lines.begin, 0).data;
      const int64_t repeat_count = is_upsampled ? operand_.x_factor : 1;
      if (y > band.lines.begin && get_input_line(y) == get_input_line(y - 1))
        std::memcpy(destination, buffer.at(y - band.lines.begin - 1, 0).data,
                    size_t(input_shape_.width * repeat_count * element_size));
      else if (element_size == 1)
        repeat_elements(static_cast<const uint8_t*>(source), input_shape_.width, repeat_count,
                        static_cast<uint8_t*>(destination));
      else
        repeat_elements(static_cast<const float*>(source), input_shape_.width, repeat_count,
                        static_cast<float*>(destination));
    }
    return buffer;
  }

 private:
  const VectorKernels& kernels_;
  const UpsampledOperand& operand_;
  const ImageShape input_shape_;
  const Images<void> out_;
  const int64_t channels_;
};

void write_band(const VectorKernels& kernels, const Segment& segment, const ElementwiseStage* stage,
                Images<void> out, Band band, TypedMatrix destination, float* scratch) {
  const Shape shape = out.channels_last ? Shape{out.shape.width, segment.channels}
                                        : Shape{band.lines.size(), out.shape.width};
  const auto read_operand = [&](const UpsampledOperand& operand, int64_t slot) {
    TypedMatrix buffer = operand.as_matrix(shape.columns);
    buffer.data = scratch + slot * shape.rows * shape.columns;
    return BandReader(kernels, operand, out, segment.channels)
        .read_band(band, stage ? buffer : destination);
  };
  const TypedMatrix a = read_operand(segment.a, 0);
  const TypedMatrix b = segment.b ? read_operand(*segment.b, 1) : TypedMatrix{};
  // Reshape a plane's contiguous lines to rows of kFixedPointColumns, so that the kernel, whose
  // outer loop is over columns, reads memory sequentially.
  const auto is_contiguous = [&](const TypedMatrix& matrix) {
    return !matrix.data || (matrix.stride == shape.columns && !matrix.broadcast_columns);
  };
  if (stage && !out.channels_last && is_contiguous(a) && is_contiguous(b) &&
      shape.rows * shape.columns % kFixedPointColumns == 0) {
    const auto reshape_rows = [](TypedMatrix matrix) {
      return matrix.stride = kFixedPointColumns, matrix;
    };
    return stage->apply_elementwise(
        reshape_rows(a), reshape_rows(b),
        {shape.rows * shape.columns / kFixedPointColumns, kFixedPointColumns}, band.channel, true,
        reshape_rows(destination));
  }
  if (stage)
    return stage->apply_elementwise(a, b, shape, band.channel, !out.channels_last, destination);
  if (a.data == destination.data) return;
  const int64_t element_size = destination.element_size();
  copy_rows_exact(kernels, {get_bytes(a), a.stride * element_size},
                  {shape.rows, shape.columns * element_size},
                  {get_bytes(destination), destination.stride * element_size});
}

DequantizationParams get_first_operand_dequantization(const Segment& segment) {
  DequantizationParams a(segment.channels, segment.a.qparams);
  if (!segment.norm_scale) return a;
  a.input_zero_point.reset();
  for (int64_t c = 0; c < segment.channels; ++c) a.scale[c] *= segment.norm_scale[c];
  for (int64_t c = 0; c < segment.channels; ++c)
    a.bias[c] = a.bias[c] * segment.norm_scale[c] + segment.norm_bias[c];
  return a;
}

}  // namespace

void assemble_segments(const VectorKernels& kernels, const std::vector<Segment>& segments,
                       Images<void> out) {
  const ImageShape shape = out.shape;
  std::deque<std::optional<ElementwiseStage>> stages;  // empty for a segment that is only copied
  for (const Segment& segment : segments) {
    stages.emplace_back();
    if (!segment.b && !segment.norm_scale && is_identity(segment.activation) &&
        segment.a.qparams == segment.qparams)
      continue;
    stages.back().emplace(
        kernels, get_first_operand_dequantization(segment),
        segment.b ? std::optional(DequantizationParams(segment.channels, segment.b->qparams))
                  : std::nullopt,
        segment.multiply, segment.activation, segment.qparams);
  }

  constexpr int64_t kBandLines = 64;
  const int64_t height = out.channels_last ? 1 : kBandLines;
  const int64_t band_count = ceil_div(shape.height, height);
  const int64_t plane_count = out.channels_last ? 1 : shape.channels;
  const int64_t band_size = height * shape.width * shape.channels / plane_count;
  parallel_for(shape.batch * plane_count * band_count, band_size / 8 + 50, [&](Span tasks) {
    const Buffer<float> scratch(2 * band_size);
    for (int64_t i = tasks.begin; i < tasks.end; ++i) {
      const int64_t first_line = i % band_count * height, plane = i / band_count % plane_count;
      Band band{i / band_count / plane_count,
                0,
                {first_line, std::min(first_line + height, shape.height)}};
      int64_t first_channel = 0;
      for (size_t s = 0; s < segments.size(); first_channel += segments[s++].channels) {
        const ImageOperand output{out, segments[s].qparams};
        TypedMatrix destination =
            output.as_matrix(shape.width).at(i / band_count * shape.height + first_line, 0);
        if (out.channels_last)
          destination = output.as_matrix(shape.channels).at(i * shape.width, first_channel);
        else if (band.channel = plane - first_channel;
                 band.channel < 0 || band.channel >= segments[s].channels)
          continue;
        write_band(kernels, segments[s], stages[s] ? &*stages[s] : nullptr, out, band, destination,
                   scratch.data());
      }
    }
  });
  for (const auto& stage : stages)
    if (stage) stage->require_finite();
}

}  // namespace wb
