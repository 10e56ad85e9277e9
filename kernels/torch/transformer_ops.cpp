// Linear layers fused with norms, activations and residuals. workbench/graph/ops/ describes their
// arguments.
#include <cmath>

#include "operators/decoding.h"
#include "operators/dense.h"
#include "torch/chain.h"

namespace wb {
namespace {

enum NormPosition : int64_t { kNoNorm, kNormBefore, kNormAfter };

std::vector<Tensor> project_op(Tensor x, std::vector<Tensor> packed, Sizes output_counts,
                               OptionalTensor norm_weight, OptionalTensor norm_bias, double epsilon,
                               bool subtract_mean, bool has_norm) {
  WB_REQUIRE(!packed.empty() && packed.size() == output_counts.size() && x.dim() > 0,
             "Expected at least one layer, one output count per layer and an input of rank 1 or "
             "more, got ",
             packed.size(), " layers, outputs ", output_counts, " and shape ", get_sizes(x), ".");
  Sizes sizes = get_sizes(x);
  const int64_t width = sizes.back();
  const NormParams norm = parse_norm(norm_weight, norm_bias, epsilon, subtract_mean, width);
  x = to_contiguous(std::move(x));
  std::vector<PackedWeights> weights;
  std::vector<LinearLayer> layers;
  std::vector<Tensor> results;
  weights.reserve(packed.size());
  for (size_t i = 0; i < packed.size(); ++i) {
    weights.push_back(view_linear_weights(packed[i], width, sizes.back() = output_counts[i]));
    results.push_back(allocate_tensor<float>(sizes));
    layers.push_back({&weights.back(), {get_data<float>(results.back()), output_counts[i]}});
  }
  run_projections(layers, has_norm ? &norm : nullptr, {get_data<const float>(x), width},
                  x.numel() / width);
  return results;
}

Tensor dense_op(Tensor x, OptionalTensor up, OptionalTensor gate, OptionalTensor down,
                OptionalTensor residual, OptionalTensor norm_weight, OptionalTensor norm_bias,
                double epsilon, bool subtract_mean, int64_t norm_position, int64_t output_count,
                std::vector<double> activation) {
  Sizes sizes = get_sizes(x);
  WB_REQUIRE(!sizes.empty() && sizes.back() > 0 &&
                 (up || (!gate && !down && output_count == sizes.back())),
             "A dense block needs a nonempty last axis and, without `up`, no `gate` or `down` and "
             "`outputs` equal to that axis. Got shape ",
             sizes, " and outputs=", output_count, ".");
  const int64_t width = sizes.back(), row_count = x.numel() / width;
  std::optional<PackedWeights> up_weights, gate_weights, down_weights;
  if (up) up_weights = view_linear_weights(*up, width, down ? kAnyOutputCount : output_count);
  if (gate) gate_weights = view_linear_weights(*gate, width, up_weights->n);
  if (down) down_weights = view_linear_weights(*down, up_weights->n, output_count);
  const int64_t norm_width = norm_position == kNormBefore ? width : output_count;
  const NormParams norm = parse_norm(norm_weight, norm_bias, epsilon, subtract_mean, norm_width);
  x = to_contiguous(std::move(x));
  sizes.back() = output_count;
  Tensor out = allocate_tensor<float>(sizes);
  const auto get_pointer = [](const std::optional<PackedWeights>& w) { return w ? &*w : nullptr; };
  run_dense_block(*(up_weights ? up_weights->engine : select_best_engine()).vector_kernels,
                  {get_pointer(up_weights), get_pointer(gate_weights), get_pointer(down_weights),
                   parse_activation(activation, 0),
                   get_float_array(residual, row_count * output_count, "residual"),
                   norm_position == kNoNorm ? nullptr : &norm, norm_position == kNormBefore},
                  {get_data<const float>(x), width}, row_count,
                  {get_data<float>(out), output_count});
  return out;
}

struct HeadErrorModel {
  float margin;
  const float* mean_row;      // [k], subtracted from the weights before they were quantized
  const float* error_bounds;  // [n]
};

HeadErrorModel parse_error_model(Tensor& error_model, const PackedWeights& w) {
  const float* values = get_float_array(error_model, 1 + w.k + w.n, "errors");
  return {values[0], values + 1, values + 1 + w.k};
}

// workbench/generation/head.py builds `quantized_head` and `error_model`.
Tensor rescored_head_op(Tensor x, Tensor quantized_head, Tensor error_model, Tensor weight,
                        OptionalTensor bias) {
  Sizes sizes = get_sizes(x);
  const PackedWeights w =
      view_linear_weights(quantized_head, sizes.empty() ? 0 : sizes.back(), kAnyOutputCount);
  const HeadErrorModel errors = parse_error_model(error_model, w);
  const OutputHead head{{get_float_array(weight, w.n * w.k, "weight"), w.k},
                        get_float_array(bias, w.n, "bias"),
                        errors.error_bounds,
                        {w.n, w.k}};
  const int64_t row_count = x.numel() / w.k;
  const Matrix<const float> input{get_data<const float>(x = to_contiguous(std::move(x))), w.k};
  sizes.back() = w.n;
  Tensor out = allocate_tensor<float>(sizes);
  const Matrix<float> logits{get_data<float>(out), w.n};
  run_linear(w, input, row_count, logits);
  for (int64_t r = 0; r < row_count; ++r) {
    const float* row = input.at(r).data;
    std::vector<float> smoothed(row, row + w.k);
    for (int64_t i = 0; w.input_multiplier && i < w.k; ++i) smoothed[i] *= w.input_multiplier[i];
    rescore_logits(head, row, compute_dot_product(errors.mean_row, row, w.k),
                   std::sqrt(compute_dot_product(smoothed.data(), smoothed.data(), w.k)),
                   errors.margin, logits.at(r).data);
  }
  return out;
}

const ChainRegistration kProject("project", run_chain_step<project_op>),
    kDense("dense", run_chain_step<dense_op>);

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def(
      "project(Tensor x, Tensor[] packed, int[] outputs, Tensor? gain, Tensor? shift, "
      "float epsilon, bool centred, bool normed) -> Tensor[]");
  m.def(
      "dense(Tensor x, Tensor? up, Tensor? gate, Tensor? down, Tensor? residual, Tensor? gain, "
      "Tensor? shift, float epsilon, bool centred, int place, int outputs, float[] activation) "
      "-> Tensor");
  m.def(
      "rescored_head(Tensor x, Tensor estimate, Tensor errors, Tensor weight, Tensor? bias) -> "
      "Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("project", TORCH_BOX(&project_op));
  m.impl("dense", TORCH_BOX(&dense_op));
  m.impl("rescored_head", TORCH_BOX(&rescored_head_op));
}

}  // namespace wb
