// Batched GEMM of two int8 operands, neither of them prepacked, as in attention.
#pragma once

#include "runtime/engine.h"

namespace wb {

// A batch of [row_count][k] matrices. Either row_stride or k_stride is 1.
struct MatrixBatch {
  const int8_t* data;
  int64_t row_count;
  int64_t matrix_stride, row_stride, k_stride;
};

constexpr int64_t kMaxBatchedK = 131071;  // 128 * 128 * k fits int32

// out[m][r][c] = sum over i < k of a[m][r][i] * b[m][c][i], exactly and in parallel. a.k_stride
// must be 1. Throws if k exceeds kMaxBatchedK.
void run_batched_gemm(const Microkernel& microkernel, int64_t batch_size, int64_t k, MatrixBatch a,
                      MatrixBatch b, int32_t* out);

}  // namespace wb
