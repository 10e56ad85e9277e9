// The inner loop for 4-way dot product instructions: 4 rows by 16 columns, in 16 accumulators.
#pragma once

#include "microkernels/arm/gemm_blocks.h"

namespace wb {
namespace {

// Isa provides kInputShift, load_inputs (of 16 bytes) and dot<Group>(accumulators, weights,
// inputs).
template <class Isa>
struct DotKernel {
  static constexpr int kMaxRows = 4;
  static constexpr InputShift kInputShift = Isa::kInputShift;

  template <int Rows>
  __attribute__((noinline)) static void compute_block(const BlockArgs& block,
                                                      PacedPrefetcher& shared_prefetcher) {
    int32x4_t accumulators[Rows][kVectorsPerPanel];
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      WB_UNROLL
      for (int v = 0; v < kVectorsPerPanel; ++v)
        accumulators[r][v] = vld1q_s32(block.initial_values + 4 * v);
    }

    PacedPrefetcher prefetcher = shared_prefetcher;
    const int8_t* w = block.w;
    int64_t i = 0;
    do {
      decltype(Isa::load_inputs(block.a)) inputs[Rows];
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) inputs[r] = Isa::load_inputs(block.a + r * block.a_stride + i);
      prefetcher.prefetch_line();
      const auto accumulate_group = [&](auto group) __attribute__((always_inline)) {
        constexpr int Group = decltype(group)::value;
        WB_UNROLL
        for (int v = 0; v < kVectorsPerPanel; ++v) {
          const int8x16_t weights = vld1q_s8(w + 4 * kPanelColumns * Group + 16 * v);
          WB_UNROLL
          for (int r = 0; r < Rows; ++r)
            accumulators[r][v] = Isa::template dot<Group>(accumulators[r][v], weights, inputs[r]);
        }
      };
      accumulate_group(Constant<0>{}), accumulate_group(Constant<1>{}),
          accumulate_group(Constant<2>{}), accumulate_group(Constant<3>{});
      w += kKAlignment * kPanelColumns;
    } while ((i += kKAlignment) < block.k);
    shared_prefetcher = prefetcher;

    int32_t* const out = block.accumulators;
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      WB_UNROLL
      for (int v = 0; v < kVectorsPerPanel; ++v)
        vst1q_s32(out + r * kStripColumns + 4 * v, accumulators[r][v]);
    }
  }
};

}  // namespace
}  // namespace wb
