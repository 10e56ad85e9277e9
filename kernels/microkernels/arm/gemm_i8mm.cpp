// The GEMM microkernel for the I8MM extension. usmmla multiplies 2 rows by 2 columns over 8
// elements of k. Panels hold groups of 4, so the loop first zips each weight register. The register
// tile is 24 rows by 4 columns, to amortize those zips.
#include "microkernels/arm/gemm_dot.h"

namespace wb {
namespace {

constexpr int kMaxRowPairs = 12;
constexpr int kKBlock = 1024;  // elements of k that are interleaved at a time

// Used for up to 4 rows, where the zips would cost more than usmmla saves.
struct Sudot {
  static constexpr InputShift kInputShift = InputShift::kNone;
  static WB_INLINE uint8x16_t load_inputs(const uint8_t* p) { return vld1q_u8(p); }
  template <int Group>
  static WB_INLINE int32x4_t dot(int32x4_t accumulators, int8x16_t weights, uint8x16_t inputs) {
    return vsudotq_laneq_s32(accumulators, weights, inputs, Group);
  }
};

// Writes out[k_size / 8][pair_count][2][8]. With an odd row count, the last row is duplicated.
void interleave_row_pairs(const MicrokernelArgs& args, int64_t k_begin, int k_size, int pair_count,
                          uint8_t* out) {
  for (int pair = 0; pair < pair_count; ++pair) {
    const uint8_t* upper = args.a + 2 * pair * args.a_stride + k_begin;
    const uint8_t* lower = upper + (2 * pair + 1 < args.row_count ? args.a_stride : 0);
    uint8_t* destination = out + 16 * pair;
    for (int i = 0; i < k_size; i += 16, destination += 32 * pair_count) {
      const uint64x2_t x = vreinterpretq_u64_u8(vld1q_u8(upper + i));
      const uint64x2_t y = vreinterpretq_u64_u8(vld1q_u8(lower + i));
      vst1q_u8(destination, vreinterpretq_u8_u64(vzip1q_u64(x, y)));
      vst1q_u8(destination + 16 * pair_count, vreinterpretq_u8_u64(vzip2q_u64(x, y)));
    }
  }
}

// Computes `row_count` rows by 4 columns. Adds them to `out` if `accumulate`, otherwise stores
// them.
template <int RowPairs>
__attribute__((noinline)) void compute_mmla_block(const uint8_t* a, const int8_t* w, int k_size,
                                                  int row_count, bool accumulate, int32_t* out,
                                                  PacedPrefetcher& shared_prefetcher) {
  int32x4_t accumulators[RowPairs][2];
  WB_UNROLL
  for (int pair = 0; pair < RowPairs; ++pair)
    accumulators[pair][0] = accumulators[pair][1] = vdupq_n_s32(0);

  PacedPrefetcher prefetcher = shared_prefetcher;
  const int8_t* const end = w + k_size * kPanelColumns;
  do {
    prefetcher.prefetch_line();
    WB_UNROLL
    for (int half = 0; half < 2; ++half, w += 8 * kPanelColumns, a += 16 * RowPairs) {
      const int32x4_t first_group = vreinterpretq_s32_s8(vld1q_s8(w));
      const int32x4_t second_group = vreinterpretq_s32_s8(vld1q_s8(w + 4 * kPanelColumns));
      const int8x16_t left = vreinterpretq_s8_s32(vzip1q_s32(first_group, second_group));
      const int8x16_t right = vreinterpretq_s8_s32(vzip2q_s32(first_group, second_group));
      WB_UNROLL
      for (int pair = 0; pair < RowPairs; ++pair) {
        const uint8x16_t inputs = vld1q_u8(a + 16 * pair);
        accumulators[pair][0] = vusmmlaq_s32(accumulators[pair][0], inputs, left);
        accumulators[pair][1] = vusmmlaq_s32(accumulators[pair][1], inputs, right);
      }
    }
  } while (w < end);
  shared_prefetcher = prefetcher;

  const auto store_row = [&](int row, int64x2_t columns) __attribute__((always_inline)) {
    int32_t* const destination = out + row * kStripColumns;
    const int32x4_t value = vreinterpretq_s32_s64(columns);
    vst1q_s32(destination, accumulate ? vaddq_s32(vld1q_s32(destination), value) : value);
  };
  WB_UNROLL
  for (int pair = 0; pair < RowPairs; ++pair) {
    const int64x2_t left = vreinterpretq_s64_s32(accumulators[pair][0]);
    const int64x2_t right = vreinterpretq_s64_s32(accumulators[pair][1]);
    store_row(2 * pair, vzip1q_s64(left, right));
    if (pair + 1 < RowPairs || row_count == 2 * RowPairs)
      store_row(2 * pair + 1, vzip2q_s64(left, right));
  }
}

// Implements the contract of MicrokernelArgs. Requires FEAT_I8MM.
void compute_tile(const MicrokernelArgs& args) {
  if (args.row_count <= DotKernel<Sudot>::kMaxRows)
    return compute_tile_in_blocks<DotKernel<Sudot>>(args);
  alignas(64) uint8_t a[2 * kMaxRowPairs * kKBlock];
  const int pair_count = (args.row_count + 1) / 2;
  PacedPrefetcher prefetcher(args, args.panel_count * kVectorsPerPanel);
  for (int64_t k_begin = 0; k_begin < args.k; k_begin += kKBlock) {
    const int k_size = int(scalar_min<int64_t>(kKBlock, args.k - k_begin));
    interleave_row_pairs(args, k_begin, k_size, pair_count, a);
    dispatch_constant<kMaxRowPairs>(pair_count, [&](auto count) {
      for (int c = 0; c < args.panel_count * kPanelColumns; c += 4) {
        const int8_t* w = args.w + c / kPanelColumns * args.panel_stride + k_begin * kPanelColumns +
                          c % kPanelColumns * 4;
        compute_mmla_block<decltype(count)::value>(a, w, k_size, args.row_count, k_begin > 0,
                                                   args.accumulators + c, prefetcher);
      }
    });
  }
}

}  // namespace

const Microkernel kI8mmMicrokernel{2 * kMaxRowPairs, compute_tile, nullptr, nullptr};

}  // namespace wb
