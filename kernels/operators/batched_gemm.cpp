#include "operators/batched_gemm.h"

#include <cstring>

#include "operators/gemm.h"

namespace wb {
namespace {

// Up to this row count, packing b costs more than multiplying it unpacked.
constexpr int64_t kMaxUnpackedRows = 2;
constexpr int64_t kKBlock = 4096;     // so that a packed strip stays in the L2 cache
constexpr uint8_t kInputShift = 128;  // microkernels take unsigned inputs

// One matrix of each batch, and the rows and columns of their product that one thread computes.
struct GemmTask {
  Matrix<const int8_t> a;
  const int8_t* b;
  int64_t b_row_stride, b_k_stride, k;
  Span rows, columns;
  Matrix<int32_t> out;
};

// Compilers vectorize this function and the next with 16-bit multiplies on every target.
void compute_row_by_dot_products(const GemmTask& task, int64_t row, int16_t* widened_row) {
  constexpr int kColumnBlock = 4;
  std::copy_n(task.a.at(row).data, task.k, widened_row);
  int32_t* out = task.out.at(row).data;
  for (int64_t c = task.columns.begin; c < task.columns.end; c += kColumnBlock) {
    dispatch_constant<kColumnBlock>(
        int(std::min<int64_t>(kColumnBlock, task.columns.end - c)), [&](auto count) {
          constexpr int Count = decltype(count)::value;
          const int8_t* b = task.b + c * task.b_row_stride;
          int32_t accumulators[Count] = {};
          for (int64_t i = 0; i < task.k; ++i) {
            WB_UNROLL
            for (int j = 0; j < Count; ++j)
              accumulators[j] += widened_row[i] * int16_t(b[j * task.b_row_stride + i]);
          }
          std::copy_n(accumulators, Count, out + c);
        });
  }
}

void compute_row_by_axpy(const GemmTask& task, int64_t row) {
  int32_t* __restrict out = task.out.at(row, task.columns.begin).data;
  const int64_t width = task.columns.size();
  std::fill_n(out, width, 0);
  for (int64_t i = 0; i < task.k; ++i) {
    const int16_t factor = task.a.at(row).data[i];
    if (factor == 0) continue;  // true of most quantized attention probabilities
    const int8_t* __restrict b = task.b + i * task.b_k_stride + task.columns.begin;
    for (int64_t c = 0; c < width; ++c) out[c] += int16_t(factor * b[c]);
  }
}

void multiply_unpacked(const GemmTask& task) {
  const Buffer<int16_t> widened_row(task.b_k_stride == 1 ? task.k : 0);
  for (int64_t row = task.rows.begin; row < task.rows.end; ++row)
    task.b_k_stride == 1 ? compute_row_by_dot_products(task, row, widened_row.data())
                         : compute_row_by_axpy(task, row);
}

// Packs up to kPanelColumns rows of b into one panel, zero-padded to `padded_k`.
void pack_panel(const GemmTask& task, Span columns, Span k_range, int64_t padded_k,
                int8_t* __restrict panel) {
  const int8_t* b = task.b + columns.begin * task.b_row_stride + k_range.begin * task.b_k_stride;
  const int64_t row_stride = task.b_row_stride, k_stride = task.b_k_stride;
  const int64_t aligned_k = columns.size() == kPanelColumns ? k_range.size() / 4 * 4 : 0;
  for (int64_t i = 0; i < aligned_k; i += 4) {
    int8_t* destination = panel + i * kPanelColumns;
    if (k_stride == 1) {
      WB_UNROLL
      for (int c = 0; c < kPanelColumns; ++c)
        std::memcpy(destination + 4 * c, b + c * row_stride + i, 4);
    } else {
      int8_t source[4][kPanelColumns];
      for (int j = 0; j < 4; ++j) std::memcpy(source[j], b + (i + j) * k_stride, kPanelColumns);
      for (int c = 0; c < kPanelColumns; ++c)
        for (int j = 0; j < 4; ++j) destination[4 * c + j] = source[j][c];
    }
  }
  std::fill(panel + aligned_k * kPanelColumns, panel + padded_k * kPanelColumns, int8_t{0});
  for (int64_t c = 0; c < columns.size(); ++c)
    for (int64_t i = aligned_k; i < k_range.size(); ++i)
      panel[i / 4 * 4 * kPanelColumns + 4 * c + i % 4] = b[c * row_stride + i * k_stride];
}

// Adds the product over `k_range` to the output, or overwrites the output if k_range.begin is 0.
void multiply_packed(const Microkernel& microkernel, const GemmTask& task, Span k_range) {
  const int64_t k_size = k_range.size(), padded_k = round_up(k_size, kKAlignment);
  // Row 0 holds shifted zeros, so its accumulators are the term that the shift adds to every other
  // row.
  const int64_t row_count = task.rows.size() + 1, stride = round_up(padded_k, 64) | 64;
  const Buffer<uint8_t> shifted(row_count * stride);
  std::fill_n(shifted.data(), row_count * stride, kInputShift);
  for (int64_t r = 1; r < row_count; ++r) {
    const int8_t* source = task.a.at(task.rows.begin + r - 1, k_range.begin).data;
    std::transform(source, source + k_size, &shifted[r * stride],
                   [](int8_t value) { return uint8_t(value + kInputShift); });
  }

  const Buffer<int8_t> strip(padded_k * kStripColumns);
  alignas(64) int32_t accumulators[kMaxMicrokernelRows * kStripColumns], shift_terms[kStripColumns],
      weight_sums[kStripColumns];
  MicrokernelArgs args{};
  args.a_stride = stride;
  args.w = args.prefetch_address = strip.data();
  args.panel_stride = padded_k * kPanelColumns;
  args.k = padded_k;
  args.accumulators = accumulators;
  const MicrokernelScope microkernel_scope(microkernel);
  for (int64_t first_column = task.columns.begin; first_column < task.columns.end;
       first_column += kStripColumns) {
    const int64_t width = std::min<int64_t>(kStripColumns, task.columns.end - first_column);
    args.panel_count = int(ceil_div(width, kPanelColumns));
    args.weight_sums = nullptr;
    for (int64_t c = 0; c < width; c += kPanelColumns)
      pack_panel(task, {first_column + c, first_column + std::min(c + kPanelColumns, width)},
                 k_range, padded_k, &strip[c * padded_k]);
    for_each_chunk({0, row_count}, microkernel.max_rows, [&](Span block) {
      args.a = &shifted[block.begin * stride];
      args.row_count = int(block.size());
      microkernel.compute_tile(args);
      if (block.begin == 0) {
        for (int c = 0; c < args.panel_count * kPanelColumns; ++c)
          weight_sums[c] = (shift_terms[c] = accumulators[c]) / kInputShift;
        args.weight_sums = weight_sums;
      }
      for (int64_t r = std::max<int64_t>(block.begin, 1); r < block.end; ++r) {
        const int32_t* source = accumulators + (r - block.begin) * kStripColumns;
        int32_t* out = task.out.at(task.rows.begin + r - 1, first_column).data;
        if (k_range.begin == 0)
          for (int64_t c = 0; c < width; ++c) out[c] = source[c] - shift_terms[c];
        else
          for (int64_t c = 0; c < width; ++c) out[c] += source[c] - shift_terms[c];
      }
    });
  }
}

void run_task(const Microkernel& microkernel, GemmTask task) {
  if (task.rows.size() <= kMaxUnpackedRows) return multiply_unpacked(task);
  for_each_chunk(task.rows, choose_block_rows(std::min(task.k, kKBlock)) * 2, [&](Span block) {
    task.rows = block;
    for (int64_t k_begin = 0; k_begin < task.k; k_begin += kKBlock)
      multiply_packed(microkernel, task, {k_begin, std::min(k_begin + kKBlock, task.k)});
  });
}

}  // namespace

void run_batched_gemm(const Microkernel& microkernel, int64_t batch_size, int64_t k, MatrixBatch a,
                      MatrixBatch b, int32_t* out) {
  WB_REQUIRE(k <= kMaxBatchedK, "k is too long for int32 accumulators: expected at most ",
             kMaxBatchedK, ", got ", k, ".");
  // With k = 0, a.data and b.data are null.
  if (k == 0) return void(std::fill_n(out, batch_size * a.row_count * b.row_count, 0));
  // Assign complete matrices to threads if there are enough. Otherwise partition the longer axis.
  const int64_t thread_count = SerialScope::get_available_threads();
  const int64_t partition_count = batch_size < 2 * thread_count ? thread_count : 1;
  const bool partition_rows = a.row_count > b.row_count;
  const int64_t cycles = (a.row_count + kMaxUnpackedRows) * b.row_count * k / 16 / partition_count;
  parallel_for(batch_size * partition_count, cycles, [&](Span tasks) {
    for (int64_t task_index = tasks.begin; task_index < tasks.end; ++task_index) {
      const int64_t m = task_index / partition_count;
      const Span rows{0, a.row_count}, columns{0, b.row_count};
      run_task(
          microkernel,
          {{a.data + m * a.matrix_stride, a.row_stride},
           b.data + m * b.matrix_stride,
           b.row_stride,
           b.k_stride,
           k,
           partition_rows ? rows.get_partition(task_index % partition_count, partition_count)
                          : rows,
           partition_rows ? columns
                          : columns.get_partition(task_index % partition_count, partition_count),
           {out + m * a.row_count * b.row_count, b.row_count}});
    }
  });
}

}  // namespace wb
