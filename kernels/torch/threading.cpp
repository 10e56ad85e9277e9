// The kernels use torch's thread pool, because a second OpenMP runtime would conflict with torch's.
#include "torch/tensors.h"

namespace wb {

int64_t get_thread_count() { return torch::stable::get_num_threads(); }

void run_on_threads(int64_t count, int64_t grain_size, void (*body)(int64_t, int64_t, void*),
                    void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain_size, body, context));
}

}  // namespace wb
