// The integer GEMM driver: tiling, prefetching, the epilogue and the partition over threads.
#pragma once

#include "operators/input_quantization.h"
#include "operators/prefetch_schedule.h"

namespace wb {

// Keeps the current thread configured for a microkernel.
class MicrokernelScope {
 public:
  explicit MicrokernelScope(const Microkernel& microkernel) : microkernel_(microkernel) {
    if (microkernel_.configure_thread) microkernel_.configure_thread();
  }
  ~MicrokernelScope() {
    if (microkernel_.release_thread) microkernel_.release_thread();
  }

 private:
  const Microkernel& microkernel_;
};

inline Span get_panel_columns(const PackedWeights& w, Span panels) {
  return {panels.begin * kPanelColumns, std::min(panels.end * kPanelColumns, w.n)};
}

// Multiplies `row_count` rows of `a` by `panels` of one group, over `k_range`, on this thread.
// Calls callback(rows, columns, accumulators) for each finished block; the accumulators have stride
// kStripColumns and are valid only during the call. The bounds of `k_range` are multiples of
// kKAlignment and its size is at most kMaxK. The rows of `a` must be readable to its end. Each
// strip of weights is read from memory once, by prefetching it during the previous strip.
template <class Callback>
void for_each_tile(const PackedWeights& w, int64_t group, Span panels, Matrix<const uint8_t> a,
                   int64_t row_count, Span k_range, const Callback& callback,
                   PrefetchSchedule prefetch_schedule = {}) {
  if (row_count == 0) return;
  const Microkernel& microkernel = *w.engine.microkernel;
  const MicrokernelScope microkernel_scope(microkernel);
  alignas(64) int32_t accumulators[kMaxMicrokernelRows * kStripColumns];
  const int64_t tile_count = ceil_div(row_count, microkernel.max_rows);
  // With a small k, tiles are batched to amortize the setup of the epilogue.
  const int64_t tiles_per_batch =
      k_range.size() <= 512 ? kMaxMicrokernelRows / microkernel.max_rows : 1;
  // Balance the tile heights: a last tile of one or two rows would be bound by loading its weights.
  // AMX is exempt, because its tiles cost the same at any height.
  const bool balance_rows = microkernel.max_rows < kMaxMicrokernelRows;
  const int64_t tile_rows = balance_rows ? row_count / tile_count : microkernel.max_rows;
  const int64_t taller_tile_count = balance_rows ? row_count % tile_count : 0;
  const int64_t call_count = tile_count * ceil_div(panels.size(), kPanelsPerStrip);

  MicrokernelArgs args{};
  args.a_stride = a.stride;
  args.panel_stride = w.get_panel_bytes();
  args.k = k_range.size();
  args.int16_accumulation_length = int(w.int16_accumulation_length);
  for (int64_t first_panel = panels.begin; first_panel < panels.end;
       first_panel += kPanelsPerStrip) {
    const Span strip{first_panel, std::min(first_panel + kPanelsPerStrip, panels.end)};
    args.w = w.get_panel(group, first_panel) + k_range.begin * kPanelColumns;
    args.panel_count = int(strip.size());
    const bool has_weight_sums = !w.zero_points && k_range.size() == w.padded_k;
    args.weight_sums = has_weight_sums
                           ? w.weight_sums + group * w.padded_n + first_panel * kPanelColumns
                           : nullptr;
    const bool has_next_strip = strip.end < panels.end;
    args.prefetch_address = has_next_strip ? w.get_panel(group, strip.end) : args.w;
    args.prefetch_stride =
        has_next_strip ? std::min<int64_t>(64, ceil_div(2 * kStripColumns, tile_count)) : 0;
    const int64_t prefetch_bytes_per_tile =
        has_next_strip ? kPanelsPerStrip * args.panel_stride / tile_count : 0;

    for (int64_t index = 0, row = 0; index < tile_count;) {
      const int64_t first_row = row;
      for (const int64_t batch_end = std::min(index + tiles_per_batch, tile_count);
           index < batch_end; ++index) {
        args.a = a.data + row * a.stride + k_range.begin;
        args.row_count = int(std::min(tile_rows + (index < taller_tile_count), row_count - row));
        args.accumulators = accumulators + (row - first_row) * kStripColumns;
        prefetch_schedule.assign_prefetch(args, call_count);
        microkernel.compute_tile(args);
        row += args.row_count;
        args.prefetch_address += prefetch_bytes_per_tile;
      }
      const Span block{first_row, row};
      callback(block, get_panel_columns(w, strip), accumulators);
    }
  }
}

// Writes the dequantized product of `a` with `panels` of one group, plus the bias, on this thread.
// `out` points at the first column of those panels.
void run_gemm(const PackedWeights& w, int64_t group, Span panels, const QuantizedRows& a,
              Matrix<float> out);

// Writes the same product as raw accumulators, without zero point corrections, for any k.
void run_gemm_int64(const PackedWeights& w, int64_t group, Span panels, Matrix<const uint8_t> a,
                    int64_t row_count, Matrix<int64_t> out);

// Returns how many input rows to prepare at a time, so that they stay in the L2 cache.
int64_t choose_block_rows(int64_t row_bytes);

// Weights up to this size stay in the L2 cache together with a block of rows.
constexpr int64_t kMaxCachedWeightBytes = 256 << 10;

// With this many rows, a thread's arithmetic hides the cost of reading all the weights.
constexpr int64_t kMinRowsPerThread = 48;

struct ThreadGrid {
  int64_t row_partitions, column_partitions;
};

// Partitions rows where there are enough, so that each thread quantizes only its own inputs. With
// few rows, reading the weights dominates, so columns are partitioned instead.
ThreadGrid choose_thread_grid(int64_t row_count, int64_t panel_count, int64_t k);

// One thread's part of the columns.
struct ColumnPartition {
  int64_t index, partition_count;

  Span get_panels(int64_t panel_count) const {
    // Partition by strip, which keeps tiles at full width, if there are enough strips to balance
    // the threads.
    const int64_t unit = panel_count >= 4 * kPanelsPerStrip * partition_count ? kPanelsPerStrip : 1;
    const Span units = Span{0, ceil_div(panel_count, unit)}.get_partition(index, partition_count);
    return {units.begin * unit, std::min(units.end * unit, panel_count)};
  }
};

// Calls body(rows, column partition) in parallel for each cell of the thread grid.
template <class Body>
void parallel_for_gemm(int64_t row_count, int64_t panel_count, int64_t k, const Body& body) {
  if (row_count == 0) return;
  const ThreadGrid grid = choose_thread_grid(row_count, panel_count, k);
  parallel_for(grid.row_partitions * grid.column_partitions, INT32_MAX, [&](Span tasks) {
    for (int64_t i = tasks.begin; i < tasks.end; ++i)
      body(Span{0, row_count}.get_partition(i / grid.column_partitions, grid.row_partitions),
           ColumnPartition{i % grid.column_partitions, grid.column_partitions});
  });
}

}  // namespace wb
