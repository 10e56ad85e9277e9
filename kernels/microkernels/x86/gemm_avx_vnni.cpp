// The AVX-VNNI GEMM microkernel. A register tile is 6 rows by 16 columns: 12 accumulators, 2 weight
// vectors and 1 input vector, of 16 registers.
#include "microkernels/x86/gemm_vnni.h"

namespace wb {
namespace {

constexpr int kMaxRows = 6;

struct AvxVnni {
  using Register = __m256i;
  static constexpr int kColumns = 8;
  static WB_INLINE Register setzero() { return _mm256_setzero_si256(); }
  static WB_INLINE Register load(const int8_t* p) {
    return _mm256_loadu_si256(reinterpret_cast<const Register*>(p));
  }
  static WB_INLINE Register broadcast(int32_t word) { return _mm256_set1_epi32(word); }
  static WB_INLINE Register dpbusd(Register sum, Register a, Register w) {
#ifdef WB_GCC_ASM_WORKAROUNDS
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(w));
    return sum;
#else
    return _mm256_dpbusd_avx_epi32(sum, a, w);
#endif
  }
  static WB_INLINE void store(int32_t* p, Register v) {
    _mm256_storeu_si256(reinterpret_cast<Register*>(p), v);
  }
};

// Implements the contract of MicrokernelArgs. Requires AVX-VNNI.
void compute_tile(const MicrokernelArgs& args) {
  Prefetcher prefetcher(args);
  // One row by one panel has only two dependency chains, too few to hide the latency of vpdpbusd.
  if (args.row_count == 1 && args.panel_count == kPanelsPerStrip)
    return compute_vnni_tile<AvxVnni, 1, kPanelsPerStrip, 2>(args, 0, prefetcher);
  prefetcher.stride /= 2;  // four passes of one prefetch each; the contract assumes two
  dispatch_constant<kMaxRows>(args.row_count, [&](auto row_count) {
    for (int panel = 0; panel < args.panel_count; ++panel)
      compute_vnni_tile<AvxVnni, decltype(row_count)::value, 1, 1>(args, panel, prefetcher);
  });
}

}  // namespace

const Microkernel kAvxVnniMicrokernel{kMaxRows, compute_tile, nullptr, nullptr};

}  // namespace wb
