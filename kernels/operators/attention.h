// Scaled dot-product attention in float32. It reads the heads in place from the projections.
#pragma once

#include "runtime/engine.h"
#include "runtime/span.h"

namespace wb {

// [batch][count][positions][head_size]. The last axis is contiguous.
template <class T>
struct HeadsView {
  const T* data;
  int64_t batch_stride, head_stride, position_stride;
  int64_t count, positions, head_size;

  Matrix<const T> at(int64_t sample, int64_t head) const {
    return {data + sample * batch_stride + head * head_stride, position_stride};
  }
};

struct AttentionArgs {
  int64_t batch;
  HeadsView<float> queries, keys, values;
  // Each mask has one row of keys per query. `data` is null for an absent mask.
  HeadsView<uint8_t> boolean_mask;
  HeadsView<float> additive_mask;
  float scale;
  bool causal;
  // If set, each head's keys are [head_size][positions], and the rows of both keys and values are
  // readable to the end of a panel.
  bool from_cache = false;
};

// Restricts the batch size and the masks to `samples`. Queries, keys and values are unchanged.
inline AttentionArgs slice_masks(AttentionArgs args, Span samples) {
  args.batch = samples.size();
  if (args.boolean_mask.data) args.boolean_mask.data = args.boolean_mask.at(samples.begin, 0).data;
  if (args.additive_mask.data)
    args.additive_mask.data = args.additive_mask.at(samples.begin, 0).data;
  return args;
}

// Writes out[batch][query positions][query heads * value head_size], in parallel. The query head
// count must be a multiple of the key head count. A fully masked query gives zeros.
void run_attention(const VectorKernels& kernels, const AttentionArgs& args, float* out);

}  // namespace wb
