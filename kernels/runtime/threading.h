// Parallel loops on the host's thread pool.
#pragma once

#include <algorithm>

#include "runtime/span.h"

namespace wb {

// The host defines these two functions, so that the kernels need no thread pool of their own.
int64_t get_thread_count();
void run_on_threads(int64_t count, int64_t grain_size, void (*body)(int64_t, int64_t, void*),
                    void* context);

// Disables nested parallelism on the current thread for the lifetime of the object.
class SerialScope {
 public:
  SerialScope() { ++get_nesting_depth(); }
  ~SerialScope() { --get_nesting_depth(); }
  static int64_t get_available_threads() { return get_nesting_depth() ? 1 : get_thread_count(); }

 private:
  static int& get_nesting_depth() {
    static thread_local int depth = 0;
    return depth;
  }
};

// Calls body(span) on disjoint spans that cover [0, count). The estimate `cycles_per_item` sets the
// grain size; a small loop runs on the calling thread.
template <class Body>
void parallel_for(int64_t count, int64_t cycles_per_item, const Body& body) {
  constexpr int64_t kMinCyclesPerThread = 8000;
  const int64_t grain_size = ceil_div(kMinCyclesPerThread, std::max<int64_t>(cycles_per_item, 1));
  if (count == 0) return;
  if (count < 2 * grain_size || SerialScope::get_available_threads() == 1)
    return body(Span{0, count});
  run_on_threads(
      count, grain_size,
      [](int64_t begin, int64_t end, void* context) {
        (*static_cast<const Body*>(context))(Span{begin, end});
      },
      const_cast<Body*>(&body));
}

}  // namespace wb
