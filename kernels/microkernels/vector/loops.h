// Loop and dispatch helpers for the vector kernels.
#pragma once

#include "microkernels/microkernel.h"
#include "microkernels/vector_kernels.h"

#ifdef __GNUC__
#define WB_INLINE_LAMBDA __attribute__((always_inline))
#else
#define WB_INLINE_LAMBDA
#endif

namespace wb {
namespace {

// Calls body(index, lane_count) over `count` elements. Only the last call can have fewer than
// kLanes lanes; loads then return 0 in the remaining lanes.
template <class Body>
WB_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, int(count - i));
}

// Prefetches the cache line at base + bytes, which may lie past the end of the buffer.
WB_INLINE void prefetch([[maybe_unused]] const void* base, [[maybe_unused]] int64_t bytes) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0,
                     2);
#endif
}

// Calls body(Constant<flag>{}), to hoist a branch out of a loop.
template <class Body>
WB_INLINE void dispatch_bool(bool flag, const Body& body) {
  flag ? body(Constant<1>{}) : body(Constant<0>{});
}

}  // namespace
}  // namespace wb
