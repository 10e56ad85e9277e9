// Embedding kernels: dequantize table rows and pool them.
#pragma once

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

void accumulate_int8_row(const int8_t* weights, int64_t count, float scale, int32_t zero_point,
                         float factor, float* out) {
  for_each_vector(count, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const FloatVector value =
        to_floats(load_bytes(weights + i, lane_count) - splat(zero_point)) * splat(scale);
    store(out + i, load(out + i, lane_count) + splat(factor) * value, lane_count);
  });
}

template <bool Asymmetric>
WB_INLINE FloatVector dequantize_row(const EmbeddingTable& table, int64_t row, int64_t column,
                                     int lane_count) {
  const Int32Vector quantized = load_bytes(table.weights.at(row, column).data, lane_count);
  return to_floats(Asymmetric ? quantized - splat(table.zero_points[row]) : quantized) *
         splat(table.scales[row]);
}

template <bool Asymmetric, int VectorCount>
WB_INLINE void sum_columns(const EmbeddingTable& table, const EmbeddingBags& bags, int64_t bag,
                           int64_t first_column, int lane_count, float* out) {
  constexpr int64_t kPrefetchDistance = 16;
  const int64_t end = bag + 1 < bags.bag_count ? bags.offsets[bag + 1] : bags.index_count;
  FloatVector accumulators[VectorCount];
  WB_UNROLL
  for (int v = 0; v < VectorCount; ++v) accumulators[v] = splat(0.f);
  int64_t used_count = 0;
  for (int64_t i = bags.offsets[bag]; i < end; ++i) {
    const int64_t row = bags.indices[i];
    const int64_t prefetch_row =
        bags.indices[scalar_min(i + kPrefetchDistance, bags.index_count - 1)];
    prefetch(table.weights.at(prefetch_row, first_column).data, 0);
    if (row == bags.padding_index) continue;
    ++used_count;
    WB_UNROLL
    for (int v = 0; v < VectorCount; ++v) {
      const FloatVector values =
          dequantize_row<Asymmetric>(table, row, first_column + v * kLanes, lane_count);
      accumulators[v] =
          accumulators[v] +
          (bags.per_sample_weights ? splat(bags.per_sample_weights[i]) * values : values);
    }
  }
  WB_UNROLL
  for (int v = 0; v < VectorCount; ++v) {
    if (bags.pooling == kMean && used_count)
      accumulators[v] = accumulators[v] / splat(float(used_count));
    store(out + first_column + v * kLanes, accumulators[v], lane_count);
  }
}

void sum_embedding_bags(const EmbeddingTable& shared_table, const EmbeddingBags& bags,
                        int64_t begin, int64_t end, float* out) {
  const EmbeddingTable table = shared_table;  // copied, because a vector store may alias it
  const int64_t* const indices = bags.indices;
  dispatch_bool(table.zero_points, [&](auto asymmetric) WB_INLINE_LAMBDA {
    constexpr bool Asymmetric = decltype(asymmetric)::value;
    if (!bags.offsets) {
      for (int64_t bag = begin; bag < end; ++bag) {
        for_each_vector(table.width,
                        [&, row = indices[bag]](int64_t i, int lane_count) WB_INLINE_LAMBDA {
                          store(out + bag * table.width + i,
                                dequantize_row<Asymmetric>(table, row, i, lane_count), lane_count);
                        });
      }
      return;
    }
    for (int64_t bag = begin; bag < end; ++bag) {
      float* const pooled = out + bag * table.width;
      int64_t column = 0;
      while (const int64_t vector_count = scalar_min<int64_t>((table.width - column) / kLanes, 4)) {
        dispatch_constant<4>(int(vector_count), [&](auto count) WB_INLINE_LAMBDA {
          sum_columns<Asymmetric, decltype(count)::value>(table, bags, bag, column, kLanes, pooled);
        });
        column += vector_count * kLanes;
      }
      if (column < table.width)
        sum_columns<Asymmetric, 1>(table, bags, bag, column, int(table.width - column), pooled);
    }
  });
}

}  // namespace
}  // namespace wb
