// Blocking shared by the ARM GEMM microkernels. A call covers many more rows than fit in registers,
// so that every row block but the first reads each panel from the L1 cache.
#pragma once

#include <arm_neon.h>

#include "microkernels/microkernel.h"

namespace wb {
namespace {

constexpr int kVectorsPerPanel = kPanelColumns / 4;  // each holds 4 columns

// Spreads the prefetches of MicrokernelArgs::prefetch_address over `pass_count` passes along k.
// Each pass prefetches one cache line for every kKAlignment elements.
struct PacedPrefetcher {
  uintptr_t address;  // an integer, since it may run past the end of the weights
  int64_t stride;

  PacedPrefetcher(const MicrokernelArgs& args, int pass_count)
      : address(reinterpret_cast<uintptr_t>(args.prefetch_address)),
        stride(scalar_min<int64_t>(
            64, (args.prefetch_stride * kKAlignment / 2 + pass_count - 1) / pass_count)) {}

  WB_INLINE void prefetch_line() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += stride;
  }
};

// accumulators = initial_values + a @ w, for a block of rows and one panel. The layouts are those
// of MicrokernelArgs.
struct BlockArgs {
  const uint8_t* a;
  int64_t a_stride;
  const int8_t* w;
  int64_t k;
  const int32_t* initial_values;  // [kPanelColumns]
  int32_t* accumulators;
};

// The offset that a kernel subtracts from each input, because most ARM multiply instructions
// require operands of the same signedness.
enum class InputShift { kNone, kBy128, kOther };

// Computes, for each column of a panel, the term that cancels the effect of the input shift.
template <class Kernel>
WB_INLINE void compute_shift_compensation(const MicrokernelArgs& args, int panel,
                                          int32_t* compensation) {
  for (int c = 0; c < kPanelColumns; ++c) compensation[c] = 0;
  if (Kernel::kInputShift == InputShift::kNone) return;
  if (Kernel::kInputShift == InputShift::kBy128 && args.weight_sums) {
    for (int c = 0; c < kPanelColumns; ++c)
      compensation[c] = 128 * args.weight_sums[panel * kPanelColumns + c];
    return;
  }
  // The exact result for a row of zeros is 0, so the kernel's result for it is the error.
  static uint8_t zero_row[kMaxK];
  PacedPrefetcher idle_prefetcher(args, 1);
  idle_prefetcher.stride = 0;
  Kernel::template compute_block<1>(
      {zero_row, 0, args.w + panel * args.panel_stride, args.k, compensation, compensation},
      idle_prefetcher);
  for (int c = 0; c < kPanelColumns; ++c) compensation[c] = -compensation[c];
}

// Implements Microkernel::compute_tile. Kernel provides kMaxRows, kInputShift and
// compute_block<Rows>(BlockArgs, PacedPrefetcher&).
template <class Kernel>
void compute_tile_in_blocks(const MicrokernelArgs& args) {
  constexpr int kMaxRows = Kernel::kMaxRows;
  PacedPrefetcher prefetcher(args, args.panel_count * ((args.row_count + kMaxRows - 1) / kMaxRows));
  for (int panel = 0; panel < args.panel_count; ++panel) {
    int32_t compensation[kPanelColumns];
    compute_shift_compensation<Kernel>(args, panel, compensation);
    for (int row = 0; row < args.row_count; row += kMaxRows) {
      const BlockArgs block{args.a + row * args.a_stride,
                            args.a_stride,
                            args.w + panel * args.panel_stride,
                            args.k,
                            compensation,
                            args.accumulators + row * kStripColumns + panel * kPanelColumns};
      dispatch_constant<kMaxRows>(scalar_min(kMaxRows, args.row_count - row), [&](auto row_count) {
        Kernel::template compute_block<decltype(row_count)::value>(block, prefetcher);
      });
    }
  }
}

}  // namespace
}  // namespace wb
