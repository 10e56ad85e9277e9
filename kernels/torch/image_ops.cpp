// Convolutions, and the ops that keep tensors quantized between them. workbench/graph/ops/
// describes their arguments.
#include "operators/col2im.h"
#include "operators/conv.h"
#include "operators/elementwise.h"
#include "operators/pooling.h"
#include "torch/chain.h"

namespace wb {
namespace {

// Five values for y and then five for x, in the field order of WindowAxis.
Window parse_window(const Sizes& values) {
  WB_REQUIRE(
      values.size() == 10,
      "A window must have 10 values (kernel, stride, dilation and two paddings per axis), got ",
      values, ".");
  const auto parse_axis = [&](const int64_t* fields) {
    const WindowAxis axis{fields[0], fields[1], fields[2], fields[3], fields[4]};
    WB_REQUIRE(axis.kernel >= 1 && axis.stride >= 1 && axis.dilation >= 1 &&
                   axis.padding_before >= 0 && axis.padding_after >= 0,
               "A window's kernel, stride and dilation must be at least 1 and its paddings at "
               "least 0, got ",
               values, ".");
    return axis;
  };
  return {parse_axis(&values[0]), parse_axis(&values[5])};
}

// One value per spatial axis.
struct SpatialPair {
  int64_t y, x;
};

SpatialPair parse_spatial_pair(const Sizes& values, size_t index) {
  return {values[2 * index], values[2 * index + 1]};
}

struct BatchNormParams {
  const float *mean, *variance;
  const float *weight, *bias;  // or null
  float epsilon;
};

// `tensors` is empty, or the mean and the variance, optionally followed by the weight and the bias.
std::optional<BatchNormParams> parse_batch_norm(std::vector<Tensor>& tensors, double epsilon,
                                                int64_t channels) {
  if (tensors.empty()) return std::nullopt;
  WB_REQUIRE(tensors.size() == 2 || tensors.size() == 4,
             "Batch norm must have 2 or 4 tensors, got ", tensors.size(), ".");
  const auto get_array = [&](size_t index, const char* name) {
    return index < tensors.size() ? get_float_array(tensors[index], channels, name) : nullptr;
  };
  return BatchNormParams{get_array(0, "Batch norm's mean"), get_array(1, "Batch norm's variance"),
                         get_array(2, "Batch norm's weight"), get_array(3, "Batch norm's bias"),
                         float(epsilon)};
}

// Composes `params` with the batch norm that follows it.
void fold_batch_norm(BatchNormParams batch_norm, DequantizationParams& params) {
  const auto [mean, variance, weight, bias, epsilon] = batch_norm;
  const int64_t count = params.channels;
  std::vector<float> factor(count);
  for (int64_t c = 0; c < count; ++c) factor[c] = 1 / std::sqrt(variance[c] + epsilon);
  for (int64_t c = 0; weight && c < count; ++c) factor[c] *= weight[c];
  for (int64_t c = 0; c < count; ++c) params.scale[c] *= factor[c];
  for (int64_t c = 0; c < count; ++c) params.bias[c] = (params.bias[c] - mean[c]) * factor[c];
  for (int64_t c = 0; bias && c < count; ++c) params.bias[c] += bias[c];
}

Sizes to_sizes(ImageShape shape) {
  return {shape.batch, shape.channels, shape.height, shape.width};
}

// Consumes an op's qparams operands in order: one for each uint8 input, and then one for the output
// if that is quantized. Each buffer is parsed once.
class QParamsReader {
 public:
  QParamsReader(const std::vector<Tensor>& buffers, const Sizes& first_channels)
      : buffers_(buffers), first_channels_(first_channels) {
    WB_REQUIRE(buffers.size() == first_channels.size(),
               "first_channels must have one element per qparams buffer: expected ", buffers.size(),
               ", got ", first_channels.size(), ".");
    parse_current_buffer();
    if (current_) engine_id_ = current_->engine_id;
  }

  // Converts x to the memory format in place, and consumes an operand if x is quantized.
  ImageOperand read_input(Tensor& x, bool channels_last) {
    x = to_memory_format(std::move(x), channels_last);
    const Images<void> images{x.data_ptr(), get_image_shape(x), channels_last};
    if (has_dtype<float>(x)) return {images, std::nullopt};
    WB_REQUIRE(has_dtype<uint8_t>(x) && current_,
               "An image must be float32, or uint8 with a qparams buffer. Got ", get_dtype_name(x),
               " with ", buffers_.size() - index_, " buffers remaining.");
    const ImageOperand input{images, peek_qparams(images.shape.channels)};
    ++index_;
    parse_current_buffer();
    return input;
  }

  // Returns the next operand's qparams for `channel_count` channels of its tensor, starting at
  // `channel_offset`, or nothing if no operand remains.
  std::optional<ChannelQParams> peek_qparams(int64_t channel_count,
                                             int64_t channel_offset = 0) const {
    if (!current_) return std::nullopt;
    return current_->qparams.slice_channels(first_channels_[index_] + channel_offset,
                                            channel_count);
  }

  // Call this after reading all inputs.
  Tensor allocate_output(ImageShape shape, bool channels_last) const {
    const Sizes sizes = to_sizes(shape);
    return current_ ? allocate_tensor<uint8_t>(sizes, channels_last)
                    : allocate_tensor<float>(sizes, channels_last);
  }

  // Of the engine that the first operand names, or of the best engine if there is no operand.
  const VectorKernels& get_vector_kernels() const {
    return *select_engine(engine_id_).vector_kernels;
  }

 private:
  void parse_current_buffer() {
    current_.reset();
    if (index_ < buffers_.size())
      current_.emplace(get_packed_bytes(buffers_[index_]), buffers_[index_].numel());
  }

  const std::vector<Tensor>& buffers_;
  const Sizes& first_channels_;
  size_t index_ = 0;
  std::optional<PackedQParams> current_;
  int64_t engine_id_ = -1;
};

// A convolution's input, quantized or requantized with the layer's input qparams.
struct ConvInput {
  ConvInput(const PackedWeights& w, const Window& window, Tensor& x, QParamsReader& reader)
      : quantized{nullptr, get_image_shape(x), true} {
    const int64_t count = x.numel();
    if (has_dtype<float>(x)) {
      quantized.data = storage.emplace(count + kKAlignment).data();
      sample_qparams = quantize_images(w, view_images<const float>(x), storage->data());
      return;
    }
    const ImageOperand input = reader.read_input(x, true);
    WB_REQUIRE(w.input_mode == kStatic,
               "A convolution with a uint8 input must be static: expected input_mode ",
               int64_t(kStatic), ", got ", w.input_mode, ".");
    const ChannelQParams layer_qparams{w.input_qparams, w.input_multiplier, w.channels};
    sample_qparams.assign(quantized.shape.batch, w.input_qparams);
    quantized.data = static_cast<const uint8_t*>(input.images.data);
    if (!(input.qparams == layer_qparams) || requires_input_padding(w, window)) {
      quantized.data = storage.emplace(count + kKAlignment).data();
      assemble_segments(*w.engine.vector_kernels,
                        {{{input, 1, 1}, {}, false, kNoActivation, w.channels, layer_qparams}},
                        {storage->data(), quantized.shape, true});
    }
    // workbench/runtime/fallback.py matches the start of this message, and runs the model unfused.
    WB_REQUIRE(!w.dynamic_fallback || !is_saturated(quantized, w.input_qparams),
               "Values outside the calibrated range reached a tensor that the fused model keeps in "
               "int8. Run the unfused model on this input.");
  }

  std::optional<Buffer<uint8_t>> storage;  // empty if x is used in place
  Images<const uint8_t> quantized;
  std::vector<QParams> sample_qparams;
};

Tensor fused_conv_op(Tensor x, Tensor packed, int64_t output_channels, Sizes window_params,
                     bool channels_last, std::vector<Tensor> batch_norm_tensors, double epsilon,
                     OptionalTensor residual, std::vector<double> activation_params,
                     std::vector<Tensor> qparams_buffers, Sizes first_channels) {
  const PackedWeights w = view_packed_weights(packed);
  const Window window = parse_window(window_params);
  const ImageShape shape = get_conv_output_shape(w, window, get_image_shape(x), output_channels);
  const auto batch_norm = parse_batch_norm(batch_norm_tensors, epsilon, output_channels);
  const Activation activation = parse_activation(activation_params, 0);
  QParamsReader reader(qparams_buffers, first_channels);
  const ConvInput input(w, window, x, reader);
  std::optional<ImageOperand> addend;
  if (residual) addend = reader.read_input(*residual, true);
  WB_REQUIRE(!addend || addend->images.shape == shape, "residual must have the output's shape ",
             to_sizes(shape), ", got ", get_sizes(*residual), ".");

  Tensor result = reader.allocate_output(shape, channels_last);
  const ImageOperand out{{result.data_ptr(), shape, channels_last},
                         reader.peek_qparams(output_channels)};
  ConvOutput output{shape, out.as_matrix(output_channels), channels_last, nullptr, false, {}};
  std::optional<ElementwiseStage> epilogue;
  if (batch_norm || addend || !is_identity(activation) || out.qparams) {
    WB_REQUIRE(channels_last,
               "channels_last must be true for a convolution with an epilogue, got false.");
    output.epilogue_reads_accumulators = has_uniform_dequantization(w, input.sample_qparams);
    DequantizationParams params = output.epilogue_reads_accumulators
                                      ? get_accumulator_dequantization(w)
                                      : DequantizationParams(output_channels, std::nullopt);
    if (batch_norm) fold_batch_norm(*batch_norm, params);
    std::optional<DequantizationParams> residual_params;
    if (addend) {
      residual_params.emplace(output_channels, addend->qparams);
      output.residual = addend->as_matrix(output_channels);
    }
    output.epilogue = &epilogue.emplace(*w.engine.vector_kernels, std::move(params),
                                        std::move(residual_params), false, activation, out.qparams);
  }
  run_conv(w, window, input.quantized, input.sample_qparams.data(), output);
  if (epilogue) epilogue->require_finite();
  return result;
}

Tensor conv_op(Tensor x, Tensor packed, int64_t output_channels, Sizes window_params,
               bool channels_last, int64_t /* static_bits */, bool /* dynamic_fallback */) {
  return fused_conv_op(std::move(x), std::move(packed), output_channels, std::move(window_params),
                       channels_last, {}, 0, {}, {}, {}, {});
}

Tensor overlap_op(Tensor taps, OptionalTensor bias, int64_t groups, Sizes window_params,
                  Sizes output_padding, bool channels_last, int64_t engine_id) {
  const Window window = parse_window(window_params);
  WB_REQUIRE(output_padding.size() == 2, "The output padding must have 2 elements, got ",
             output_padding, ".");
  const SpatialPair padding = parse_spatial_pair(output_padding, 0);
  const ImageShape input_shape = get_image_shape(taps);
  const int64_t tap_count = window.get_tap_count();
  WB_REQUIRE(groups > 0 && input_shape.channels % (groups * tap_count) == 0,
             "The channel count of taps must be a multiple of ", groups, " groups times ",
             tap_count, " taps, got ", input_shape.channels, ".");
  const ImageShape shape{input_shape.batch, input_shape.channels / tap_count,
                         window.y.get_input_size(input_shape.height) + padding.y,
                         window.x.get_input_size(input_shape.width) + padding.x};
  WB_REQUIRE(shape.height > 0 && shape.width > 0,
             "The padding leaves no output: its size would be ", shape.height, " x ", shape.width,
             ". Give a larger input.");
  taps = to_memory_format(std::move(taps), true);
  Tensor out = allocate_tensor<float>(to_sizes(shape), channels_last);
  run_col2im(*select_engine(engine_id).vector_kernels, window, groups,
             {get_data<const float>(taps), input_shape, true},
             get_float_array(bias, shape.channels, "bias"),
             {get_data<float>(out), shape, channels_last});
  return out;
}

enum Operation : int64_t { kCopy, kAdd, kMultiply };

ImageShape get_upsampled_shape(const UpsampledOperand& operand) {
  const ImageShape shape = operand.images.shape;
  return {shape.batch, shape.channels, shape.height * operand.y_factor,
          shape.width * operand.x_factor};
}

// Returns the segment's output shape. The kernel can broadcast only `b` along the vectorized axis,
// so this swaps the operands if `a` needs that.
ImageShape broadcast_operands(Segment& segment) {
  const ImageShape a = get_upsampled_shape(segment.a);
  if (!segment.b) return a;
  const ImageShape b = get_upsampled_shape(*segment.b);
  if (segment.a.images.channels_last ? a.channels < b.channels : segment.a.images.shape.width == 1)
    std::swap(segment.a, *segment.b);
  ImageShape result = a;
  for (auto axis :
       {&ImageShape::batch, &ImageShape::channels, &ImageShape::height, &ImageShape::width}) {
    WB_REQUIRE(a.*axis == b.*axis || a.*axis == 1 || b.*axis == 1,
               "The operands do not broadcast: got shapes ", to_sizes(a), " and ", to_sizes(b),
               ".");
    if (a.*axis == 1) result.*axis = b.*axis;
  }
  return result;
}

Tensor assemble_op(std::vector<Tensor> sources, Sizes upsampling_factors, Sizes operations,
                   std::vector<double> activations, std::vector<Tensor> batch_norm_tensors,
                   double epsilon, bool channels_last, std::vector<Tensor> qparams_buffers,
                   Sizes first_channels) {
  WB_REQUIRE(!operations.empty() && upsampling_factors.size() == 2 * sources.size() &&
                 std::all_of(upsampling_factors.begin(), upsampling_factors.end(),
                             [](int64_t factor) { return factor > 0; }),
             "Expected at least one operation and ", 2 * sources.size(),
             " positive upsampling factors, got operations ", operations, " and factors ",
             upsampling_factors, ".");
  // Planes of width 1 would use one lane per vector, so they are computed channels-last.
  bool is_transposed = false;
  for (size_t i = 0; !channels_last && !is_transposed && i < sources.size(); ++i)
    is_transposed =
        get_image_shape(sources[i]).width == 1 && parse_spatial_pair(upsampling_factors, i).x > 1;
  channels_last |= is_transposed;
  QParamsReader reader(qparams_buffers, first_channels);
  size_t source_index = 0;
  const auto read_operand = [&] {
    WB_REQUIRE(source_index < sources.size(), "The operations ", operations, " need more than the ",
               sources.size(), " sources given.");
    const SpatialPair factors = parse_spatial_pair(upsampling_factors, source_index);
    return UpsampledOperand{reader.read_input(sources[source_index++], channels_last), factors.y,
                            factors.x};
  };
  std::vector<Segment> segments;
  ImageShape shape{};
  for (const int64_t operation : operations) {
    Segment segment{read_operand(),
                    {},
                    operation == kMultiply,
                    parse_activation(activations, segments.size()),
                    0,
                    {}};
    if (operation != kCopy) segment.b = read_operand();
    const ImageShape segment_shape = broadcast_operands(segment);
    WB_REQUIRE(segments.empty() ||
                   (segment_shape.batch == shape.batch && segment_shape.height == shape.height &&
                    segment_shape.width == shape.width),
               "Concatenated images may differ only in their channels, got shapes ",
               to_sizes(shape), " and ", to_sizes(segment_shape), ".");
    segment.channels = segment_shape.channels;
    shape = {segment_shape.batch, shape.channels + segment_shape.channels, segment_shape.height,
             segment_shape.width};
    segments.push_back(segment);
  }
  const auto batch_norm = parse_batch_norm(batch_norm_tensors, epsilon, shape.channels);
  DequantizationParams norm(batch_norm ? shape.channels : 0, std::nullopt);
  if (batch_norm) fold_batch_norm(*batch_norm, norm);
  int64_t first_channel = 0;
  for (Segment& segment : segments) {
    if (batch_norm) {
      WB_REQUIRE(!segment.b, "With batch norm, every operation must be a copy (0), got ",
                 operations, ".");
      segment.norm_scale = &norm.scale[first_channel];
      segment.norm_bias = &norm.bias[first_channel];
    }
    segment.qparams = reader.peek_qparams(segment.channels, first_channel);
    first_channel += segment.channels;
  }
  Tensor out = reader.allocate_output(shape, channels_last);
  if (out.numel())
    assemble_segments(reader.get_vector_kernels(), segments,
                      {out.data_ptr(), shape, channels_last});
  return is_transposed ? to_contiguous(std::move(out)) : out;
}

// Empty `window_params` select global pooling.
Tensor pool_op(Tensor x, Sizes window_params, bool is_average, std::vector<Tensor> qparams_buffers,
               Sizes first_channels) {
  QParamsReader reader(qparams_buffers, first_channels);
  const ImageOperand input = reader.read_input(x, true);
  const ImageShape input_shape = input.images.shape;
  WB_REQUIRE(input.qparams, "Pooling requires a uint8 input, got ", get_dtype_name(x), ".");
  WB_REQUIRE(is_average || reader.peek_qparams(input_shape.channels) == input.qparams,
             "Max pooling requires output qparams equal to the input's, which have scale ",
             input.qparams->scale, " and zero_point ", input.qparams->zero_point, ".");
  if (window_params.empty())
    window_params = {input_shape.height, 1, 1, 0, 0, input_shape.width, 1, 1, 0, 0};
  const Window window = parse_window(window_params);
  const ImageShape shape = window.get_output_shape(input_shape, input_shape.channels);
  Tensor result = reader.allocate_output(shape, true);
  const ImageOperand out{{result.data_ptr(), shape, true}, reader.peek_qparams(shape.channels)};
  if (is_average)
    run_average_pool(reader.get_vector_kernels(), window, input, out);
  else
    run_max_pool(reader.get_vector_kernels(), window, input, out.images);
  return result;
}

// AOTInductor passes an empty list as None, so each list that may be empty is optional.
using OptionalTensors = std::optional<std::vector<Tensor>>;
using OptionalSizes = std::optional<Sizes>;

template <class List>
List take_or_empty(std::optional<List>& list) {
  return list ? std::move(*list) : List();
}

Tensor fused_conv_nullable_op(Tensor x, Tensor packed, int64_t output_channels, Sizes window_params,
                              bool channels_last, OptionalTensors batch_norm_tensors,
                              double epsilon, OptionalTensor residual,
                              std::vector<double> activation, OptionalTensors qparams_buffers,
                              OptionalSizes first_channels) {
  return fused_conv_op(std::move(x), std::move(packed), output_channels, std::move(window_params),
                       channels_last, take_or_empty(batch_norm_tensors), epsilon,
                       std::move(residual), std::move(activation), take_or_empty(qparams_buffers),
                       take_or_empty(first_channels));
}

Tensor assemble_nullable_op(std::vector<Tensor> sources, Sizes upsampling_factors, Sizes operations,
                            std::vector<double> activations, OptionalTensors batch_norm_tensors,
                            double epsilon, bool channels_last, OptionalTensors qparams_buffers,
                            OptionalSizes first_channels) {
  return assemble_op(std::move(sources), std::move(upsampling_factors), std::move(operations),
                     std::move(activations), take_or_empty(batch_norm_tensors), epsilon,
                     channels_last, take_or_empty(qparams_buffers), take_or_empty(first_channels));
}

Tensor pool_nullable_op(Tensor x, OptionalSizes window_params, bool is_average,
                        std::vector<Tensor> qparams_buffers, Sizes first_channels) {
  return pool_op(std::move(x), take_or_empty(window_params), is_average, std::move(qparams_buffers),
                 std::move(first_channels));
}

const ChainRegistration kConv("fused_conv", run_chain_step<fused_conv_op>),
    kOverlap("overlap", run_chain_step<overlap_op>),
    kAssemble("assemble", run_chain_step<assemble_op>), kPool("pool", run_chain_step<pool_op>);

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def(
      "overlap(Tensor taps, Tensor? bias, int groups, int[] slides, int[] extra, "
      "bool channels_last, int engine) -> Tensor");
  m.def(
      "conv(Tensor x, Tensor packed, int outputs, int[] slides, bool channels_last, "
      "int static_bits, bool dynamic_fallback=False) -> Tensor");
  m.def(
      "fused_conv(Tensor x, Tensor packed, int outputs, int[] slides, bool channels_last, "
      "Tensor[]? statistics, float epsilon, Tensor? residual, float[] activation, "
      "Tensor[]? codings, int[]? first_channels) -> Tensor");
  m.def(
      "assemble(Tensor[] sources, int[] factors, int[] operations, float[] activations, "
      "Tensor[]? statistics, float epsilon, bool channels_last, Tensor[]? codings, int[]? "
      "first_channels) -> Tensor");
  m.def(
      "pool(Tensor x, int[]? slides, bool mean, Tensor[] codings, int[] first_channels) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("conv", TORCH_BOX(&conv_op));
  m.impl("fused_conv", TORCH_BOX(&fused_conv_nullable_op));
  m.impl("overlap", TORCH_BOX(&overlap_op));
  m.impl("assemble", TORCH_BOX(&assemble_nullable_op));
  m.impl("pool", TORCH_BOX(&pool_nullable_op));
}

}  // namespace wb
