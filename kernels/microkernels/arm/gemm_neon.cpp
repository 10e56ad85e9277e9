// The baseline NEON GEMM microkernel. It multiplies signed bytes into int16, which has twice the
// throughput of int16 into int32, and then widens the products with sadalp.
#include "microkernels/arm/gemm_blocks.h"

namespace wb {
namespace {

// The products of 16 pairs of bytes. This is inline assembly because, with intrinsics, Clang delays
// the additions until the products spill.
struct Int16Products {
  int16x8_t low, high;

  WB_INLINE void multiply(int8x16_t x, int8x16_t y) {
    asm volatile("smull %0.8h, %1.8b, %2.8b" : "=w"(low) : "w"(x), "w"(y));
    asm volatile("smull2 %0.8h, %1.16b, %2.16b" : "=w"(high) : "w"(x), "w"(y));
  }
  WB_INLINE void multiply_subtract(int8x16_t x, int8x16_t y) {
    asm volatile("smlsl %0.8h, %1.8b, %2.8b" : "+w"(low) : "w"(x), "w"(y));
    asm volatile("smlsl2 %0.8h, %1.16b, %2.16b" : "+w"(high) : "w"(x), "w"(y));
  }
  WB_INLINE void accumulate_pairwise(int32x4_t (&accumulators)[2]) const {
    asm volatile("sadalp %0.4s, %1.8h" : "+w"(accumulators[0]) : "w"(low));
    asm volatile("sadalp %0.4s, %1.8h" : "+w"(accumulators[1]) : "w"(high));
  }
};

// The sum of two products of a - 128 can reach 32768, which overflows int16. Their difference
// cannot, so a Paired kernel maps every second group of 4 inputs to 127 - a and subtracts its
// products. That halves the widening instructions, but the shift compensation costs an extra row.
template <bool Paired>
struct NeonKernel {
  static constexpr int kMaxRows = Paired ? 2 : 1;
  static constexpr InputShift kInputShift = Paired ? InputShift::kOther : InputShift::kBy128;

  // Each accumulator register holds two partial sums for each of two columns.
  template <int Rows, int Group>
  static WB_INLINE void accumulate_two_groups(int32x4_t (&accumulators)[Rows][kVectorsPerPanel][2],
                                              const int32x4_t (&inputs)[Rows], const int8_t* w) {
    int8x16_t first_inputs[Rows], second_inputs[Rows];
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      first_inputs[r] = vreinterpretq_s8_s32(vdupq_laneq_s32(inputs[r], Group));
      second_inputs[r] = vreinterpretq_s8_s32(vdupq_laneq_s32(inputs[r], Group + 1));
    }
    WB_UNROLL
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      const int8x16_t first_weights = vld1q_s8(w + 4 * kPanelColumns * Group + 16 * v);
      const int8x16_t second_weights = vld1q_s8(w + 4 * kPanelColumns * (Group + 1) + 16 * v);
      Int16Products products[Rows];
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) products[r].multiply(first_weights, first_inputs[r]);
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        if constexpr (Paired) {
          products[r].multiply_subtract(second_weights, second_inputs[r]);
        } else {
          products[r].accumulate_pairwise(accumulators[r][v]);
          products[r].multiply(second_weights, second_inputs[r]);
        }
      }
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) products[r].accumulate_pairwise(accumulators[r][v]);
    }
  }

  template <int Rows>
  __attribute__((noinline)) static void compute_block(const BlockArgs& block,
                                                      PacedPrefetcher& shared_prefetcher) {
    int32x4_t accumulators[Rows][kVectorsPerPanel][2] = {};
    const uint8x16_t xor_mask =
        vreinterpretq_u8_u64(vdupq_n_u64(Paired ? 0x7f7f7f7f80808080 : 0x8080808080808080));
    PacedPrefetcher prefetcher = shared_prefetcher;
    const int8_t* w = block.w;
    int64_t i = 0;
    do {
      int32x4_t inputs[Rows];
      WB_UNROLL
      for (int r = 0; r < Rows; ++r)
        inputs[r] =
            vreinterpretq_s32_u8(veorq_u8(vld1q_u8(block.a + r * block.a_stride + i), xor_mask));
      prefetcher.prefetch_line();
      accumulate_two_groups<Rows, 0>(accumulators, inputs, w);
      accumulate_two_groups<Rows, 2>(accumulators, inputs, w);
      w += kKAlignment * kPanelColumns;
    } while ((i += kKAlignment) < block.k);
    shared_prefetcher = prefetcher;

    WB_UNROLL
    for (int v = 0; v < kVectorsPerPanel; ++v) {
      const int32x4_t initial_values = vld1q_s32(block.initial_values + 4 * v);
      WB_UNROLL
      for (int r = 0; r < Rows; ++r)
        vst1q_s32(
            block.accumulators + r * kStripColumns + 4 * v,
            vaddq_s32(initial_values, vpaddq_s32(accumulators[r][v][0], accumulators[r][v][1])));
    }
  }
};

// Implements the contract of MicrokernelArgs. Runs on any AArch64 CPU.
void compute_tile(const MicrokernelArgs& args) {
  if (args.row_count == 1 && args.weight_sums)
    return compute_tile_in_blocks<NeonKernel<false>>(args);
  compute_tile_in_blocks<NeonKernel<true>>(args);
}

}  // namespace

const Microkernel kNeonMicrokernel{kMaxMicrokernelRows, compute_tile, nullptr, nullptr};

}  // namespace wb
