#include "operators/linear.h"

#include "operators/weight_only_gemm.h"

namespace wb {

namespace {

// Quantized input rows, with the same interface as WeightOnlyInput.
class QuantizedInput {
 public:
  QuantizedInput(const PackedWeights& w, int64_t capacity, QParams shared_qparams)
      : w_(w), shared_qparams_(shared_qparams), buffer_(w, capacity) {}

  void load_rows(Matrix<const float> x, int64_t row_count) {
    rows_ = buffer_.quantize_rows(w_, x, row_count, shared_qparams_);
  }
  void run_gemm(const PackedWeights& w, Span panels, Matrix<float> out) const {
    wb::run_gemm(w, 0, panels, rows_, out);
  }

 private:
  const PackedWeights& w_;
  const QParams shared_qparams_;
  QuantizedRowBuffer buffer_;
  QuantizedRows rows_{};
};

}  // namespace

void run_linear_layers(const LinearLayer* layers, int64_t layer_count, Matrix<const float> x,
                       int64_t row_count, const PostGemmCallback& post_gemm) {
  const PackedWeights& first_layer = *layers[0].w;
  int64_t panel_count = 0;
  for (int64_t i = 0; i < layer_count; ++i) {
    require_input_size(first_layer.k, layers[i].w->k, "features");
    panel_count += layers[i].w->get_panel_count();
  }
  if (!std::all_of(layers + 1, layers + layer_count, [&](const LinearLayer& layer) {
        return has_same_input_quantization(first_layer, *layer.w);
      })) {
    for (int64_t i = 0; i < layer_count; ++i)
      run_linear_layers(layers + i, 1, x, row_count, i + 1 < layer_count ? nullptr : post_gemm);
    return;
  }

  const QParams shared_qparams = compute_shared_qparams(first_layer, x, {row_count, first_layer.k});
  const int64_t max_block_rows =
      choose_block_rows(first_layer.padded_k * (first_layer.input_mode == kFloatInput ? 4 : 1));
  const auto run_partition = [&](Span thread_rows, ColumnPartition partition) {
    const auto run_blocks = [&](auto&& input) {
      for_each_chunk(thread_rows, max_block_rows, [&](Span block) {
        input.load_rows(x.at(block.begin), block.size());
        for (int64_t i = 0; i < layer_count; ++i) {
          const auto& [w, out] = layers[i];
          const Span thread_panels = partition.get_panels(w->get_panel_count());
          if (thread_panels.size() == 0) continue;
          input.run_gemm(*w, thread_panels,
                         out.at(block.begin, thread_panels.begin * kPanelColumns));
          if (post_gemm && i + 1 == layer_count)
            post_gemm(block, get_panel_columns(*w, thread_panels));
        }
      });
    };
    const int64_t capacity = std::min(max_block_rows, thread_rows.size());
    first_layer.input_mode == kFloatInput
        ? run_blocks(WeightOnlyInput(first_layer, capacity))
        : run_blocks(QuantizedInput(first_layer, capacity, shared_qparams));
  };
  parallel_for_gemm(row_count, panel_count, first_layer.padded_k, run_partition);
}

}  // namespace wb
