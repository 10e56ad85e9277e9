// The ops that int8 layers call. workbench/engines/reference.py defines what each computes.
#include <numeric>

#include "operators/embedding.h"
#include "operators/linear.h"
#include "operators/recurrent.h"
#include "torch/chain.h"

namespace wb {
namespace {

Tensor linear_op(Tensor x, Tensor packed, int64_t output_count) {
  Sizes sizes = get_sizes(x);
  const PackedWeights w =
      view_linear_weights(packed, sizes.empty() ? 0 : sizes.back(), output_count);
  x = to_contiguous(std::move(x));
  sizes.back() = output_count;
  Tensor out = allocate_tensor<float>(sizes);
  run_linear(w, {get_data<const float>(x), w.k}, x.numel() / w.k, {get_data<float>(out), w.n});
  return out;
}

Tensor integer_sums_op(Tensor quantized_input, Tensor packed, int64_t output_count) {
  const PackedWeights w = view_packed_weights(packed);
  WB_REQUIRE(quantized_input.dim() == 2 && w.groups == 1 && w.bits == 8 && w.n == output_count,
             "Expected a 2-D input and 8-bit weights with groups=1 and n=", output_count,
             ", got shape ", get_sizes(quantized_input), ", bits=", w.bits, ", groups=", w.groups,
             " and n=", w.n, ".");
  require_input_size(quantized_input.size(1), w.k, "features");
  quantized_input = to_contiguous(std::move(quantized_input));
  const int64_t row_count = quantized_input.size(0);
  // The microkernels read each row's padding along k, which the input's last row lacks.
  std::vector<uint8_t> a(row_count * w.k + kKAlignment);
  std::copy_n(get_data<const uint8_t>(quantized_input), row_count * w.k, a.data());
  Tensor out = allocate_tensor<int64_t>({row_count, w.n});
  const Matrix<int64_t> accumulators{get_data<int64_t>(out), w.n};
  parallel_for_gemm(row_count, w.get_panel_count(), w.padded_k,
                    [&](Span rows, ColumnPartition partition) {
                      const Span panels = partition.get_panels(w.get_panel_count());
                      run_gemm_int64(w, 0, panels, {&a[rows.begin * w.k], w.k}, rows.size(),
                                     accumulators.at(rows.begin, panels.begin * kPanelColumns));
                    });
  return out;
}

PackedWeights view_embedding_weights(const Tensor& packed, int64_t width) {
  const PackedWeights w = view_packed_weights(packed, kRowLayout);
  WB_REQUIRE(width == w.k, "The packed weights belong to another layer: expected width ", width,
             ", got ", w.k, ".");
  return w;
}

Tensor embedding_op(Tensor indices, Tensor packed, int64_t width) {
  const PackedWeights w = view_embedding_weights(packed, width);
  indices = to_contiguous(std::move(indices));
  Sizes sizes = get_sizes(indices);
  sizes.push_back(width);
  Tensor out = allocate_tensor<float>(sizes);
  const int64_t count = indices.numel();
  run_embedding_bags(w,
                     {get_data<const int64_t>(indices), count, nullptr, count, nullptr, -1, kSum},
                     get_data<float>(out));
  return out;
}

Tensor embedding_bag_op(Tensor indices, Tensor offsets, std::optional<Tensor> per_sample_weights,
                        Tensor packed, int64_t width, int64_t pooling, int64_t padding_index) {
  const PackedWeights w = view_embedding_weights(packed, width);
  WB_REQUIRE(!per_sample_weights || per_sample_weights->numel() == indices.numel(),
             "per_sample_weights must have one element per index: expected ", indices.numel(),
             ", got ", per_sample_weights->numel(), ".");
  indices = to_contiguous(std::move(indices));
  offsets = to_contiguous(std::move(offsets));
  if (per_sample_weights) per_sample_weights = to_contiguous(*per_sample_weights);
  Tensor out = allocate_tensor<float>({offsets.numel(), width});
  run_embedding_bags(
      w,
      {get_data<const int64_t>(indices), indices.numel(), get_data<const int64_t>(offsets),
       offsets.numel(), per_sample_weights ? get_data<const float>(*per_sample_weights) : nullptr,
       padding_index, Pooling(pooling)},
      get_data<float>(out));
  return out;
}

// `state` is [1 or 2][batch][hidden size]: h, and for an LSTM also c. Returns h at every step, and
// the final state.
std::tuple<Tensor, Tensor> recurrent_op(Tensor input_gates, Tensor packed, Tensor state,
                                        std::optional<Tensor> batch_sizes, bool reverse) {
  const PackedWeights w = view_packed_weights(packed);
  WB_REQUIRE(input_gates.dim() == 2 && state.dim() == 3 && input_gates.size(1) == w.n &&
                 state.size(2) == w.k && (state.size(0) == 1 || state.size(0) == 2) &&
                 w.n == (state.size(0) + 2) * w.k,
             "The hidden state does not have this layer's size: expected gates [rows, ", w.n,
             "] and state [", w.n == 4 * w.k ? 2 : 1, ", batch, ", w.k, "], got ",
             get_sizes(input_gates), " and ", get_sizes(state), ".");
  const int64_t row_count = input_gates.size(0), batch = state.size(1);
  Sizes step_batch_sizes(batch ? row_count / batch : 0, batch);
  if (batch_sizes) {
    batch_sizes = to_contiguous(*batch_sizes);
    const int64_t* values = get_data<const int64_t>(*batch_sizes);
    step_batch_sizes.assign(values, values + batch_sizes->numel());
  }
  WB_REQUIRE(
      std::accumulate(step_batch_sizes.begin(), step_batch_sizes.end(), int64_t{0}) == row_count &&
          std::is_sorted(step_batch_sizes.rbegin(), step_batch_sizes.rend()) &&
          (step_batch_sizes.empty() ||
           (step_batch_sizes[0] <= batch && step_batch_sizes.back() >= 0)),
      "The hidden state and the input have different batch sizes: batch_sizes must not increase, "
      "must be at most the state's ",
      batch, " and must sum to the input's ", row_count, " rows, got ", step_batch_sizes, ".");
  input_gates = to_contiguous(std::move(input_gates));
  Tensor final_state = allocate_tensor<float>(get_sizes(state)),
         out = allocate_tensor<float>({row_count, w.k});
  float* h = get_data<float>(final_state);
  std::copy_n(get_data<const float>(to_contiguous(state)), state.numel(), h);
  run_recurrent(w, get_data<const float>(input_gates), step_batch_sizes, reverse, h,
                state.size(0) == 2 ? h + batch * w.k : nullptr, get_data<float>(out));
  return {out, final_state};
}

const ChainRegistration kLinear("linear", run_chain_step<linear_op>);

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(workbench, m) {
  m.def("integer_sums(Tensor codes, Tensor packed, int outputs) -> Tensor");
  m.def("linear(Tensor x, Tensor packed, int outputs) -> Tensor");
  m.def("embedding(Tensor indices, Tensor packed, int width) -> Tensor");
  m.def(
      "embedding_bag(Tensor indices, Tensor starts, Tensor? factors, Tensor packed, int width, "
      "int pooling, int skipped) -> Tensor");
  m.def(
      "recurrent(Tensor gates, Tensor packed, Tensor state, Tensor? batch_sizes, bool reverse) "
      "-> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(workbench, CPU, m) {
  m.impl("integer_sums", TORCH_BOX(&integer_sums_op));
  m.impl("linear", TORCH_BOX(&linear_op));
  m.impl("embedding", TORCH_BOX(&embedding_op));
  m.impl("embedding_bag", TORCH_BOX(&embedding_bag_op));
  m.impl("recurrent", TORCH_BOX(&recurrent_op));
}

}  // namespace wb
