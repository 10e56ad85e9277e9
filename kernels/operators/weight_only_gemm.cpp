#include "operators/weight_only_gemm.h"

#include <numeric>

namespace wb {
namespace {

// At this k, an unpacked strip takes 32 KB, and cancelling its offset loses little precision.
constexpr int64_t kMaxKBlock = 128;

}  // namespace

WeightOnlyInput::WeightOnlyInput(const PackedWeights& w, int64_t capacity)
    : w_(w),
      k_block_(w.group_size < w.padded_k ? std::gcd(w.group_size, kMaxKBlock) : kMaxKBlock),
      stride_(w.padded_k + kPanelColumns),
      inputs_(capacity * stride_),
      input_sums_(capacity * ceil_div(w.padded_k, k_block_)),
      accumulators_(capacity * kStripColumns),
      unpacked_weights_(capacity > kMaxWeightOnlyRows ? k_block_ * kStripColumns : 0),
      products_(capacity > kMaxWeightOnlyRows ? capacity * kStripColumns : 0) {}

void WeightOnlyInput::load_rows(Matrix<const float> x, int64_t row_count) {
  row_count_ = row_count;
  float factors[kKAlignment];
  for (int i = 0; i < kKAlignment; ++i)
    factors[i] = 1.f / float(1 << get_weight_bit_offset(int(w_.bits), i));
  for (int64_t r = 0; r < row_count; ++r) {
    const float* source = x.at(r).data;
    float* row = &inputs_[r * stride_];
    if (w_.input_multiplier)
      std::transform(source, source + w_.k, w_.input_multiplier, row, std::multiplies<float>());
    else
      std::copy_n(source, w_.k, row);
    std::fill(row + w_.k, row + w_.padded_k, 0.f);
    for (int64_t index = 0, k_offset = 0; k_offset < w_.padded_k; ++index) {
      float partial_sums[kKAlignment] = {};
      for (const int64_t end = std::min(k_offset + k_block_, w_.padded_k); k_offset < end;
           k_offset += kKAlignment) {
        for (int i = 0; i < kKAlignment; ++i) partial_sums[i] += row[k_offset + i];
        for (int i = 0; i < kKAlignment; ++i) row[k_offset + i] *= factors[i];
      }
      input_sums_[index * row_count + r] =
          std::accumulate(partial_sums, partial_sums + kKAlignment, 0.f);
    }
  }
}

void WeightOnlyInput::run_gemm(const PackedWeights& w, Span panels, Matrix<float> out) const {
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const Matrix<const float> x{inputs_.data(), stride_};
  const Matrix<float> accumulators{accumulators_.data(), kStripColumns};
  for (int64_t first_panel = panels.begin; first_panel < panels.end;
       first_panel += kPanelsPerStrip) {
    const int64_t column = first_panel * kPanelColumns;
    const int panel_count = int(std::min<int64_t>(kPanelsPerStrip, panels.end - first_panel));
    WeightBlock block{
        w.get_panel(0, first_panel), w.get_panel_bytes(), 0, panel_count, int(w.bits), {}, {},
        input_sums_.data()};
    kernels.scale_rows({w.bias + column, 0}, {row_count_, panel_count * kPanelColumns}, nullptr,
                       accumulators);
    for (int64_t k_begin = 0, group_end = w.group_size, scale_index = column; k_begin < w.padded_k;
         k_begin += k_block_) {
      if (k_begin == group_end) group_end += w.group_size, scale_index += w.padded_n;
      block.k = std::min(k_block_, w.padded_k - k_begin);
      block.scales = w.scales + scale_index;
      block.zero_points = w.zero_points ? w.zero_points + scale_index : nullptr;
      if (row_count_ <= kMaxWeightOnlyRows) {
        kernels.compute_weight_only_gemm(x.at(0, k_begin), int(row_count_), block,
                                         accumulators.data);
      } else {
        kernels.unpack_weights(block, unpacked_weights_.data());
        kernels.compute_float_gemm(x.at(0, k_begin), {unpacked_weights_.data(), kStripColumns},
                                   {row_count_, panel_count * kPanelColumns}, block.k, false,
                                   {products_.data(), kStripColumns});
        kernels.accumulate_scaled(products_.data(), row_count_, block, accumulators.data);
      }
      block.weights += k_block_ * kPanelColumns * w.bits / 8;
      block.input_sums += row_count_;
    }
    kernels.scale_rows(accumulators,
                       {row_count_, std::min<int64_t>(panel_count * kPanelColumns, w.n - column)},
                       nullptr, out.at(0, column - panels.begin * kPanelColumns));
  }
}

}  // namespace wb
