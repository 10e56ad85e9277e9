#include "operators/gemm.h"

#include <numeric>

namespace wb {
namespace {

// For k above kMaxK, where accumulators can overflow int32: the same epilogue in int64.
void run_gemm_large_k(const PackedWeights& w, int64_t group, Span panels, const QuantizedRows& a,
                      const int32_t* row_sums, Matrix<float> out) {
  const Span columns = get_panel_columns(w, panels);
  const Buffer<int64_t> accumulators(a.row_count * columns.size());
  run_gemm_int64(w, group, panels, a.quantized, a.row_count, {accumulators.data(), columns.size()});
  for (int64_t r = 0; r < a.row_count; ++r) {
    for (int64_t c = 0; c < columns.size(); ++c) {
      const int64_t channel = group * w.padded_n + columns.begin + c;
      int64_t corrected =
          accumulators[r * columns.size() + c] - int64_t(a.zero_points[r]) * w.weight_sums[channel];
      if (w.zero_points) corrected -= int64_t(row_sums[r]) * w.zero_points[channel];
      out.data[r * out.stride + c] =
          float(corrected) * (a.scales[r] * w.scales[channel]) + w.bias[channel];
    }
  }
}

}  // namespace

void run_gemm(const PackedWeights& w, int64_t group, Span panels, const QuantizedRows& a,
              Matrix<float> out) {
  const Buffer<int32_t> row_sums(w.zero_points ? a.row_count : 0);
  for (int64_t r = 0; w.zero_points && r < a.row_count; ++r) {
    const uint8_t* row = a.quantized.data + r * a.quantized.stride;
    row_sums[r] = std::accumulate(row, row + w.k, 0);
  }
  if (w.padded_k > kMaxK) return run_gemm_large_k(w, group, panels, a, row_sums.data(), out);

  for_each_tile(w, group, panels, a.quantized, a.row_count, {0, w.padded_k},
                [&](Span rows, Span columns, const int32_t* accumulators) {
                  const int64_t channel = group * w.padded_n + columns.begin;
                  const GemmEpilogueParams params{
                      a.scales + rows.begin,
                      a.zero_points + rows.begin,
                      w.zero_points ? &row_sums[rows.begin] : nullptr,
                      w.scales + channel,
                      w.bias + channel,
                      w.weight_sums + channel,
                      w.zero_points ? w.zero_points + channel : nullptr};
                  w.engine.vector_kernels->dequantize_accumulators(
                      {accumulators, kStripColumns}, {rows.size(), columns.size()}, params,
                      out.at(rows.begin, columns.begin - panels.begin * kPanelColumns));
                });
}

void run_gemm_int64(const PackedWeights& w, int64_t group, Span panels, Matrix<const uint8_t> a,
                    int64_t row_count, Matrix<int64_t> out) {
  for (int64_t k_begin = 0; k_begin < w.padded_k; k_begin += kMaxK) {
    for_each_tile(
        w, group, panels, a, row_count, {k_begin, std::min(k_begin + kMaxK, w.padded_k)},
        [&](Span block, Span columns, const int32_t* accumulators) {
          for (int64_t r = 0; r < block.size(); ++r) {
            int64_t* row =
                out.at(block.begin + r, columns.begin - panels.begin * kPanelColumns).data;
            for (int64_t c = 0; c < columns.size(); ++c)
              row[c] = (k_begin ? row[c] : 0) + accumulators[r * kStripColumns + c];
          }
        });
  }
}

int64_t choose_block_rows(int64_t row_bytes) {
  constexpr int64_t kMaxBlockBytes = 200 << 10, kRowMultiple = 96;  // a multiple of every max_rows
  return std::clamp<int64_t>(kMaxBlockBytes / row_bytes / kRowMultiple, 1, 2) * kRowMultiple;
}

ThreadGrid choose_thread_grid(int64_t row_count, int64_t panel_count, int64_t k) {
  constexpr int64_t kMinMacsPerThread = 1 << 20;
  // Fewer than 16 rows cost as much as 16, because reading the weights dominates.
  const int64_t mac_count = std::max<int64_t>(row_count, 16) * panel_count * kPanelColumns * k;
  const int64_t thread_count =
      std::clamp<int64_t>(mac_count / kMinMacsPerThread, 1, SerialScope::get_available_threads());
  int64_t row_partitions = std::clamp<int64_t>(row_count / kMinRowsPerThread, 1, thread_count);
  while (thread_count % row_partitions) --row_partitions;
  const int64_t column_partitions =
      std::min(thread_count / row_partitions, ceil_div(panel_count, kPanelsPerStrip));
  return {std::min(thread_count / column_partitions, row_count), column_partitions};
}

}  // namespace wb
