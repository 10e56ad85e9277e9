// Helpers shared by the x86 microkernels.
#pragma once

#include <cstring>

#include "microkernels/microkernel.h"

#ifdef WB_EMULATE
#include "emulated_intrinsics.h"  // from the tests, for instructions that their CPU lacks
#else
#include <immintrin.h>
#if defined(__GNUC__) && !defined(__clang__)
// With intrinsics alone, GCC copies and spills the accumulators in every iteration, which halves
// the speed.
#define WB_GCC_ASM_WORKAROUNDS
#endif
#endif

namespace wb {
namespace {

WB_INLINE int32_t load_int32(const void* p) {
  int32_t word;
  std::memcpy(&word, p, 4);
  return word;
}

// Advances through MicrokernelArgs::prefetch_address. The address is an integer, because it may run
// past the end of the weights.
struct Prefetcher {
  uintptr_t address;
  int64_t stride;

  explicit Prefetcher(const MicrokernelArgs& args)
      : address(reinterpret_cast<uintptr_t>(args.prefetch_address)), stride(args.prefetch_stride) {}

  WB_INLINE void prefetch_line() {
    _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
    address += stride;
  }
};

}  // namespace
}  // namespace wb
