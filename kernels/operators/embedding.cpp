#include "operators/embedding.h"

#include <string>

#include "runtime/buffer.h"
#include "runtime/threading.h"

namespace wb {
namespace {

void validate_bags(const PackedWeights& w, const EmbeddingBags& bags) {
  // Becomes negative if any index is out of range. The loop is branch-free, so that it vectorizes.
  int64_t range_flags = 0;
  for (int64_t i = 0; i < bags.index_count; ++i)
    range_flags |= bags.indices[i] | int64_t(uint64_t(w.n - 1) - uint64_t(bags.indices[i]));
  for (int64_t i = 0; range_flags < 0 && i < bags.index_count; ++i) {
    if (bags.indices[i] < 0 || bags.indices[i] >= w.n)
      throw std::out_of_range("Index " + std::to_string(bags.indices[i]) +
                              " is out of range for an embedding of " + std::to_string(w.n) +
                              " rows. Use the model's own tokenizer, and no more tokens than it "
                              "has positions.");
  }
  if (!bags.offsets || bags.bag_count == 0) return;
  WB_REQUIRE(bags.offsets[0] == 0 && std::is_sorted(bags.offsets, bags.offsets + bags.bag_count) &&
                 bags.offsets[bags.bag_count - 1] <= bags.index_count,
             "Offsets must start at 0, never decrease, and not exceed the index count ",
             bags.index_count, ". Got ", bags.bag_count, " offsets from ", bags.offsets[0], " to ",
             bags.offsets[bags.bag_count - 1], ".");
}

void accumulate_row(const PackedWeights& w, int64_t row, float factor, float* out) {
  const int8_t* weights = w.weights + row * (w.padded_k * w.bits / 8);
  for (int64_t group = 0, k_begin = 0; k_begin < w.k; ++group, k_begin += w.group_size) {
    const int64_t count = std::min(w.group_size, w.k - k_begin), scale_index = group * w.n + row;
    const int32_t zero_point = w.zero_points ? w.zero_points[scale_index] : 0;
    if (w.bits == 8) {
      w.engine.vector_kernels->accumulate_int8_row(weights + k_begin, count, w.scales[scale_index],
                                                   zero_point, factor, out + k_begin);
      continue;
    }
    for (int64_t i = k_begin; i < k_begin + count; ++i) {
      const int quantized = int8_t(uint8_t(weights[i / 2]) << (i % 2 ? 0 : 4)) >> 4;
      out[i] += factor * (float(quantized - zero_point) * w.scales[scale_index]);
    }
  }
}

}  // namespace

void run_embedding_bags(const PackedWeights& w, const EmbeddingBags& bags, float* out) {
  validate_bags(w, bags);
  const int64_t indices_per_bag = bags.index_count / std::max<int64_t>(bags.bag_count, 1) + 1;
  parallel_for(bags.bag_count, indices_per_bag * (w.k / 8 + 4), [&](Span span) {
    if (w.bits == 8 && w.group_size >= w.k && bags.pooling != kMax)
      return w.engine.vector_kernels->sum_embedding_bags(
          {{w.weights, w.padded_k}, w.k, w.scales, w.zero_points}, bags, span.begin, span.end, out);
    const Buffer<float> candidate(bags.pooling == kMax ? w.k : 0);
    for (int64_t bag = span.begin; bag < span.end; ++bag) {
      Span members{bag, bag + 1};
      if (bags.offsets)
        members = {bags.offsets[bag],
                   bag + 1 < bags.bag_count ? bags.offsets[bag + 1] : bags.index_count};
      float* pooled = out + bag * w.k;
      std::fill_n(pooled, w.k, 0.f);
      int64_t used_count = 0;
      for (int64_t i = members.begin; i < members.end; ++i) {
        if (bags.indices[i] == bags.padding_index) continue;
        if (bags.pooling == kMax && used_count) {
          std::fill_n(candidate.data(), w.k, 0.f);
          accumulate_row(w, bags.indices[i], 1.f, candidate.data());
          for (int64_t c = 0; c < w.k; ++c) pooled[c] = std::max(pooled[c], candidate[c]);
        } else {
          accumulate_row(w, bags.indices[i],
                         bags.per_sample_weights ? bags.per_sample_weights[i] : 1.f, pooled);
        }
        ++used_count;
      }
      if (bags.pooling == kMean && used_count)
        for (int64_t c = 0; c < w.k; ++c) pooled[c] /= float(used_count);
    }
  });
}

}  // namespace wb
