// An 8 by 8 transpose, for both vector widths.
#pragma once

#include "microkernels/x86/intrinsics.h"

namespace wb {
namespace {

constexpr int kTransposeBlock = 8;

WB_INLINE void transpose_block(const float* x, int64_t x_stride, float* out, int64_t out_stride) {
  WB_UNROLL
  for (int c = 0; c < 8; c += 4) {
    __m256 rows[4];  // 4 columns of rows r and r + 4
    WB_UNROLL
    for (int r = 0; r < 4; ++r)
      rows[r] = _mm256_insertf128_ps(_mm256_castps128_ps256(_mm_loadu_ps(x + r * x_stride + c)),
                                     _mm_loadu_ps(x + (r + 4) * x_stride + c), 1);
    const __m256 low01 = _mm256_unpacklo_ps(rows[0], rows[1]);
    const __m256 high01 = _mm256_unpackhi_ps(rows[0], rows[1]);
    const __m256 low23 = _mm256_unpacklo_ps(rows[2], rows[3]);
    const __m256 high23 = _mm256_unpackhi_ps(rows[2], rows[3]);
    _mm256_storeu_ps(out + (c + 0) * out_stride, _mm256_shuffle_ps(low01, low23, 0x44));
    _mm256_storeu_ps(out + (c + 1) * out_stride, _mm256_shuffle_ps(low01, low23, 0xee));
    _mm256_storeu_ps(out + (c + 2) * out_stride, _mm256_shuffle_ps(high01, high23, 0x44));
    _mm256_storeu_ps(out + (c + 3) * out_stride, _mm256_shuffle_ps(high01, high23, 0xee));
  }
}

}  // namespace
}  // namespace wb
