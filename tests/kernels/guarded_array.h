#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

// An array that ends at an unreadable page, so that any access past its end is a crash.
template <class T>
class GuardedArray {
 public:
  explicit GuardedArray(int64_t count) {
    const size_t page_size = sysconf(_SC_PAGESIZE),
                 usable_bytes = (count * sizeof(T) / page_size + 1) * page_size;
    mapped_bytes_ = usable_bytes + page_size;
    base_ = static_cast<char*>(
        mmap(nullptr, mapped_bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(base_ + usable_bytes, page_size, PROT_NONE);
    end_ = reinterpret_cast<T*>(base_ + usable_bytes);
    begin_ = end_ - count;
  }
  GuardedArray(const GuardedArray&) = delete;
  ~GuardedArray() { munmap(base_, mapped_bytes_); }

  T* begin() const { return begin_; }
  T* end() const { return end_; }
  T& operator[](int64_t index) const { return begin_[index]; }

 private:
  size_t mapped_bytes_;
  char* base_;
  T *begin_, *end_;
};
