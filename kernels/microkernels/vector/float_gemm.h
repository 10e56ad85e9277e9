// The float GEMM, in register tiles of up to 6 rows by kGemmVectors vectors.
#pragma once

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

template <int Rows, int Vectors>
void compute_float_tile(Matrix<const float> a, Matrix<const float> b, int64_t k, bool accumulate,
                        Matrix<float> out) {
  FloatVector accumulators[Rows][Vectors];
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    WB_UNROLL
    for (int v = 0; v < Vectors; ++v)
      accumulators[r][v] = accumulate ? load(out.data + r * out.stride + v * kLanes) : splat(0.f);
  }
  int64_t i = 0;
  do {
    FloatVector columns[Vectors];
    WB_UNROLL
    for (int v = 0; v < Vectors; ++v) columns[v] = load(b.data + i * b.stride + v * kLanes);
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const FloatVector input = splat(a.data[r * a.stride + i]);
      WB_UNROLL
      for (int v = 0; v < Vectors; ++v)
        accumulators[r][v] = fma(input, columns[v], accumulators[r][v]);
    }
  } while (++i < k);
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    WB_UNROLL
    for (int v = 0; v < Vectors; ++v)
      store(out.data + r * out.stride + v * kLanes, accumulators[r][v]);
  }
}

void compute_float_gemm(Matrix<const float> a, Matrix<const float> b, Shape shape, int64_t k,
                        bool accumulate, Matrix<float> out) {
  constexpr int kMaxRows = 6;
  for (int64_t c = 0; c < shape.columns; c += kGemmVectors * kLanes) {
    const int64_t vector_count = (shape.columns - c + kLanes - 1) / kLanes;
    for (int64_t r = 0; r < shape.rows; r += kMaxRows) {
      dispatch_constant<kMaxRows>(
          int(scalar_min<int64_t>(kMaxRows, shape.rows - r)), [&](auto tile_rows) {
            dispatch_constant<kGemmVectors>(
                int(scalar_min<int64_t>(kGemmVectors, vector_count)), [&](auto tile_vectors) {
                  compute_float_tile<decltype(tile_rows)::value, decltype(tile_vectors)::value>(
                      {a.data + r * a.stride, a.stride}, {b.data + c, b.stride}, k, accumulate,
                      {out.data + r * out.stride + c, out.stride});
                });
          });
    }
  }
}

}  // namespace
}  // namespace wb
