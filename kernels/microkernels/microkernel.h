// The contract between the GEMM driver and each instruction set's integer microkernel.
#pragma once

#include <cstdint>

#if defined(_MSC_VER)
#define WB_INLINE __forceinline
#define WB_UNROLL
#elif defined(__clang__)
#define WB_INLINE inline __attribute__((always_inline))
#define WB_UNROLL _Pragma("unroll")
#else
#define WB_INLINE inline __attribute__((always_inline))
#define WB_UNROLL _Pragma("GCC unroll 16")
#endif

namespace wb {

// Weights are packed in panels of kPanelColumns output columns. A strip is the kPanelsPerStrip
// adjacent panels that one microkernel call covers.
constexpr int kPanelColumns = 16;
constexpr int kPanelsPerStrip = 4;
constexpr int kStripColumns = kPanelColumns * kPanelsPerStrip;
constexpr int kKAlignment = 16;  // k is padded to a multiple of this
constexpr int kMaxMicrokernelRows = 32;
constexpr int64_t kMaxK = 32768;  // 255 * 255 * k fits int32, zero points included

// One output tile: accumulators[r][c] = sum over i < k of a[r][i] * w[c][i], exactly.
struct MicrokernelArgs {
  const uint8_t* a;  // [row_count][k]; the padding along k may hold any value
  int64_t a_stride;
  int row_count;    // 1 to Microkernel::max_rows
  const int8_t* w;  // [panel_count][k / 4][kPanelColumns][4]; zero in all padding
  int64_t panel_stride;
  int panel_count;  // 1 to kPanelsPerStrip
  int64_t k;        // a multiple of kKAlignment, at most kMaxK
  // 2, 4 or 8 if packing proved that so many products can be summed in an int16 lane without
  // overflow. Otherwise 0.
  int int16_accumulation_length;
  // Memory that a later call reads. For every 4 elements of k, the microkernel may prefetch two
  // cache lines, advancing by `prefetch_stride` bytes for each.
  const int8_t* prefetch_address;
  int64_t prefetch_stride;
  // [row_count][kStripColumns]. The first panel_count * kPanelColumns columns are overwritten.
  int32_t* accumulators;
  // The sum of each column's k weights, or null. It saves some microkernels a pass over w.
  const int32_t* weight_sums = nullptr;
};

// A microkernel allocates nothing and is safe to call from any thread.
struct Microkernel {
  int max_rows;
  void (*compute_tile)(const MicrokernelArgs&);
  // If not null, each thread calls these before and after a sequence of compute_tile calls.
  void (*configure_thread)();
  void (*release_thread)();
};

extern const Microkernel kPortableMicrokernel, kAvx2Microkernel, kAvxVnniMicrokernel,
    kAvx512VnniMicrokernel, kAmxMicrokernel;
extern const Microkernel kNeonMicrokernel, kDotprodMicrokernel, kI8mmMicrokernel;

// Internal linkage, here and in every header that an instruction set's file includes: the linker
// must never merge copies that were compiled with different flags.
namespace {

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls body(Constant<count>{}), for a count from 1 to Max, so that loops over it can unroll.
template <int Max, class Body>
WB_INLINE void dispatch_constant(int count, const Body& body) {
  if constexpr (Max > 1) {
    if (count < Max) return dispatch_constant<Max - 1>(count, body);
  }
  body(Constant<Max>{});
}

template <class T>
constexpr T scalar_min(T a, T b) {
  return a < b ? a : b;
}

}  // namespace
}  // namespace wb
