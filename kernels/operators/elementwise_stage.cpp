#include "operators/elementwise_stage.h"

namespace wb {

// One panel of padding lets a vector load start at any channel.
DequantizationParams::DequantizationParams(int64_t channels,
                                           const std::optional<ChannelQParams>& qparams)
    : channels(channels),
      scale(channels + kPanelColumns, 1.f),
      bias(channels + kPanelColumns, 0.f) {
  if (!qparams) return;
  const ChannelQParams local_qparams = *qparams;  // copied, because the stores may alias it
  input_zero_point = local_qparams.zero_point;
  for (int64_t c = 0; c < channels; ++c) scale[c] = local_qparams.get_channel_scale(c);
  for (int64_t c = 0; c < channels; ++c) bias[c] = -float(local_qparams.zero_point) * scale[c];
}

ElementwiseStage::FloatPass ElementwiseStage::make_float_pass(
    DequantizationParams a, std::optional<DequantizationParams> b, bool multiply,
    Activation activation, const std::optional<ChannelQParams>& output_qparams) {
  const int64_t channels = a.channels;
  if (activation.slope == 0) activation.min_value = std::max(activation.min_value, 0.f);
  FloatPass pass{std::move(a),
                 b ? std::move(*b) : DequantizationParams(channels, std::nullopt),
                 std::vector<float>(channels + kPanelColumns, activation.min_value),
                 std::vector<float>(channels + kPanelColumns, activation.max_value),
                 activation.slope,
                 output_qparams ? output_qparams->zero_point : 0,
                 multiply};
  if (!multiply)
    for (int64_t c = 0; c < channels; ++c) pass.a.bias[c] += pass.b.bias[c];
  if (!output_qparams) return pass;

  // Output scales are positive, so dividing by them commutes with a piecewise linear activation.
  DequantizationParams inverse_scales(channels, output_qparams);
  for (float& scale : inverse_scales.scale) scale = 1 / scale;
  const auto divide_by_output_scale = [&](std::vector<float>& values) {
    for (int64_t c = 0; c < channels; ++c) values[c] *= inverse_scales.scale[c];
  };
  for (auto* values : {&pass.a.scale, &pass.a.bias, &pass.output_min, &pass.output_max})
    divide_by_output_scale(*values);
  if (!multiply) divide_by_output_scale(pass.b.scale);
  const float output_min = float(-pass.zero_point);
  const float output_max = float(output_qparams->quant_max - pass.zero_point);
  for (auto* bounds : {&pass.output_min, &pass.output_max})
    for (float& bound : *bounds) bound = std::min(output_max, std::max(output_min, bound));
  return pass;
}

std::optional<ElementwiseStage::FixedPointPass> ElementwiseStage::make_fixed_point_pass(
    const FloatPass& pass, bool has_b) {
  const bool leaky = pass.slope != 0 && pass.slope != 1;
  if (!pass.a.input_zero_point || (has_b && !pass.b.input_zero_point) || leaky) return std::nullopt;
  FixedPointPass fixed_point;
  const auto to_q15 = [](float x) { return int16_t(std::lrint(std::min(x * 32768, 32767.f))); };
  for (int64_t c = 0; c < pass.a.channels; ++c) {
    // The factors on x and y (see FixedPointParams) that give the result in units of the output
    // scale.
    const float a = pass.multiply ? 2 * pass.a.scale[c] * pass.b.scale[c] : pass.a.scale[c] / 128;
    const float b = pass.multiply || !has_b ? 0 : pass.b.scale[c] / 128;
    if (!(std::max(a, b) < (pass.multiply ? 1.f / 16 : 1.f / 32))) return std::nullopt;
    // With at most 7 fraction bits, the int16 sum saturates only outside the uint8 output range.
    int exponent;
    std::frexp(std::max(a, b), &exponent);
    const float output_factor = std::ldexp(1.f, std::max(exponent, pass.multiply ? -15 : -7));
    fixed_point.a_factor.push_back(to_q15(a / output_factor));
    fixed_point.b_factor.push_back(to_q15(b / output_factor));
    fixed_point.output_factor.push_back(to_q15(output_factor));
    fixed_point.output_min.push_back(int16_t(std::lrint(pass.output_min[c])));
    fixed_point.output_max.push_back(int16_t(std::lrint(pass.output_max[c])));
  }
  return fixed_point;
}

// Returns an array's values starting at `channel`, or, if `planar`, Count copies of that channel's
// value.
template <class T, int Count>
struct ColumnParamsReader {
  const T* operator()(const std::vector<T>& values) {
    if (!planar) return &values[channel];
    std::fill_n(copies[used_count], Count, values[channel]);
    return copies[used_count++];
  }

  ColumnParamsReader(int64_t channel, bool planar) : channel(channel), planar(planar) {}
  int64_t channel;
  bool planar;
  int used_count = 0;
  T copies[6][Count];
};

void ElementwiseStage::run_fixed_point_pass(const TypedMatrix& a, const TypedMatrix& b, Shape shape,
                                            int64_t channel, bool planar,
                                            const TypedMatrix& out) const {
  const FloatPass& pass = float_passes_[0];
  ColumnParamsReader<int16_t, kFixedPointColumns> get_params(channel, planar);
  kernels_.apply_elementwise_fixed_point(
      a, b, shape,
      {get_params(fixed_point_pass_->a_factor), get_params(fixed_point_pass_->b_factor),
       get_params(fixed_point_pass_->output_factor), get_params(fixed_point_pass_->output_min),
       get_params(fixed_point_pass_->output_max), int16_t(*pass.a.input_zero_point),
       int16_t(pass.b.input_zero_point.value_or(0)), int16_t(pass.zero_point), pass.multiply,
       !planar},
      out);
}

ElementwiseStage::ElementwiseStage(const VectorKernels& kernels, DequantizationParams a,
                                   std::optional<DequantizationParams> b, bool multiply,
                                   Activation activation,
                                   const std::optional<ChannelQParams>& output_qparams)
    : kernels_(kernels), activation_(activation) {
  const int64_t channels = a.channels;
  const bool has_separate_activation = activation.kind != ActivationKind::kPiecewiseLinear;
  const bool has_b = b.has_value();
  float_passes_.push_back(make_float_pass(std::move(a), std::move(b), multiply,
                                          has_separate_activation ? kNoActivation : activation,
                                          has_separate_activation ? std::nullopt : output_qparams));
  if (!has_separate_activation && output_qparams)
    fixed_point_pass_ = make_fixed_point_pass(float_passes_[0], has_b);
  if (has_separate_activation && output_qparams)
    float_passes_.push_back(make_float_pass(DequantizationParams(channels, std::nullopt), {}, false,
                                            kNoActivation, output_qparams));
}

void ElementwiseStage::run_float_pass(const FloatPass& pass, const TypedMatrix& a,
                                      const TypedMatrix& b, Shape shape, int64_t channel,
                                      bool planar, const TypedMatrix& out) const {
  ColumnParamsReader<float, kPanelColumns> get_params(channel, planar);
  const ElementwiseParams params{
      get_params(pass.a.scale),
      get_params(pass.a.bias),
      get_params(pass.b.scale),
      get_params(pass.b.bias),
      get_params(pass.output_min),
      get_params(pass.output_max),
      a.dtype == TypedMatrix::kInt32 ? &pass.a.accumulator_offset[channel] : nullptr,
      pass.slope,
      pass.zero_point,
      pass.multiply,
      !planar};
  if (!kernels_.apply_elementwise(a, b, shape, params, out)) is_finite_ = false;
}

void ElementwiseStage::apply_elementwise(const TypedMatrix& a, const TypedMatrix& b, Shape shape,
                                         int64_t channel, bool planar,
                                         const TypedMatrix& out) const {
  if (fixed_point_pass_ && a.dtype == TypedMatrix::kUint8 && shape.columns >= kFixedPointColumns)
    return run_fixed_point_pass(a, b, shape, channel, planar, out);
  // Blocks are small enough that a cache line is still cached when the next columns read it.
  constexpr int64_t kBlockRows = 32, kBlockColumns = 128;
  const bool has_separate_activation = activation_.kind != ActivationKind::kPiecewiseLinear;
  if (!has_separate_activation && shape.rows <= kBlockRows)
    return run_float_pass(float_passes_[0], a, b, shape, channel, planar, out);
  const int64_t block_columns = has_separate_activation ? kBlockColumns : shape.columns;
  alignas(64) float scratch[kBlockRows * kBlockColumns];
  for (int64_t r = 0; r < shape.rows; r += kBlockRows) {
    for (int64_t c = 0; c < shape.columns; c += block_columns) {
      const Shape block{std::min(kBlockRows, shape.rows - r),
                        std::min(block_columns, shape.columns - c)};
      const int64_t first_channel = planar ? channel : channel + c;
      const TypedMatrix block_out = out.at(r, c);
      const TypedMatrix intermediate =
          float_passes_.size() > 1
              ? TypedMatrix{TypedMatrix::kFloat32, scratch, kBlockColumns, false}
              : block_out;
      run_float_pass(float_passes_[0], a.at(r, c), b.at(r, c), block, first_channel, planar,
                     intermediate);
      if (has_separate_activation)
        kernels_.apply_activation({static_cast<float*>(intermediate.data), intermediate.stride},
                                  block, activation_, {});
      if (float_passes_.size() > 1)
        run_float_pass(float_passes_[1], intermediate, {}, block, first_channel, planar, block_out);
    }
  }
}

void ElementwiseStage::require_finite() const {
  // workbench/runtime/fallback.py matches the start of this message.
  WB_REQUIRE(
      is_finite_,
      "NaN or infinity reached a tensor that the fused model keeps in int8, which cannot hold "
      "either. Clean the input, or run the unfused model to see where it goes.");
}

}  // namespace wb
