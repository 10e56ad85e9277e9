// The AVX-512 VNNI GEMM microkernel. A register tile is 6 rows by 64 columns: 24 accumulators, 4
// weight vectors and 1 input vector, of 32 registers.
#include "microkernels/x86/gemm_vnni.h"

namespace wb {
namespace {

constexpr int kMaxRows = 6;

struct Avx512Vnni {
  using Register = __m512i;
  static constexpr int kColumns = 16;
  static WB_INLINE Register setzero() { return _mm512_setzero_si512(); }
  static WB_INLINE Register load(const int8_t* p) { return _mm512_loadu_si512(p); }
  static WB_INLINE Register broadcast(int32_t word) { return _mm512_set1_epi32(word); }
  static WB_INLINE Register dpbusd(Register sum, Register a, Register w) {
#ifdef WB_GCC_ASM_WORKAROUNDS
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(w));
    return sum;
#else
    return _mm512_dpbusd_epi32(sum, a, w);
#endif
  }
  static WB_INLINE void store(int32_t* p, Register v) { _mm512_storeu_si512(p, v); }
};

// Implements the contract of MicrokernelArgs. Requires AVX-512 VNNI.
void compute_tile(const MicrokernelArgs& args) {
  Prefetcher prefetcher(args);
  dispatch_constant<kMaxRows>(args.row_count, [&](auto row_count) {
    dispatch_constant<kPanelsPerStrip>(args.panel_count, [&](auto panel_count) {
      constexpr int Rows = decltype(row_count)::value, Panels = decltype(panel_count)::value;
      // A partial strip does not prefetch: it has no free load slots, and no strip follows it.
      compute_vnni_tile<Avx512Vnni, Rows, Panels, Panels == kPanelsPerStrip ? 2 : 0>(args, 0,
                                                                                     prefetcher);
    });
  });
}

}  // namespace

const Microkernel kAvx512VnniMicrokernel{kMaxRows, compute_tile, nullptr, nullptr};

}  // namespace wb
