// Scratch memory.
#pragma once

#include <memory>

#include "runtime/span.h"

#ifdef WB_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace wb {

// Uninitialized memory, aligned to a cache line. It is aligned manually, because an aligned `new`
// is slower.
template <class T>
class Buffer {
 public:
  explicit Buffer(int64_t count)
      : memory_(count ? new char[size_t(count) * sizeof(T) + 64] : nullptr),
        data_(reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(memory_.get()), 64))) {
#ifdef WB_SANITIZE  // the alignment padding would otherwise hide an overrun
    if (count) __asan_poison_memory_region(data_ + count, memory_.get() + 64 - (char*)data_);
#endif
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> memory_;
  T* data_;
};

}  // namespace wb
