#pragma once

#include "microkernels/microkernel.h"
#include "runtime/span.h"

namespace wb {

// Up to three memory regions that the next block of rows will access. Once the weights are cached,
// microkernel calls prefetch these instead.
class PrefetchSchedule {
 public:
  void add_region(const void* data, int64_t byte_count) {
    if (data && byte_count > 0)
      regions_[region_count_++] = {static_cast<const int8_t*>(data), byte_count};
  }

  // Sets the prefetch fields of `args` to the next of `call_count` equal parts of the regions.
  void assign_prefetch(MicrokernelArgs& args, int64_t call_count) {
    if (region_count_ == 0) return;
    if (bytes_per_call_ == 0) {
      int64_t byte_count = 0;
      for (int i = 0; i < region_count_; ++i) byte_count += regions_[i].byte_count;
      stride_ = std::min<int64_t>(
          64, ceil_div(byte_count, std::max<int64_t>(call_count - region_count_, 1) * args.k / 2));
      bytes_per_call_ = stride_ * args.k / 2;
    }
    Region& region = regions_[region_count_ - 1];
    args.prefetch_address = region.data;
    args.prefetch_stride = stride_;
    if ((region.byte_count -= bytes_per_call_) > 0)
      region.data += bytes_per_call_;
    else
      --region_count_;
  }

 private:
  struct Region {
    const int8_t* data;
    int64_t byte_count;
  } regions_[3];
  int region_count_ = 0;
  int64_t stride_ = 0, bytes_per_call_ = 0;
};

}  // namespace wb
