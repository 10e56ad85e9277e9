// Autoregressive decoding: attention with a KV cache, and rescoring of the output head.
#pragma once

#include "operators/attention.h"

namespace wb {

// Rotary position embedding: [batch][positions][width], applied to the first `width` elements of
// each head.
struct RopeTables {
  HeadsView<float> cosines, sines;  // null data disables RoPE
};

// One layer's cache. `capacity` and the values' head_size are multiples of kPanelColumns.
struct KeyValueCache {
  float* keys;    // [batch][heads][head_size][capacity]
  float* values;  // [batch][heads][capacity][head_size]
  int64_t capacity;
  int64_t length;  // includes the new tokens, which come last
};

// Applies RoPE to the queries and keys of `args`, appends its keys and values to the cache, and
// attends over the cache. The masks cover cache.length keys.
void run_cached_attention(const VectorKernels& kernels, AttentionArgs args, const RopeTables&,
                          const KeyValueCache&, float* out);

// A float output head, with a bound on the error of each estimated logit.
struct OutputHead {
  Matrix<const float> weight;
  const float* bias;          // or null
  const float* error_bounds;  // per logit, in units of `error_scale`
  Shape shape;
};

// Adds `logit_offset` to the estimates in `logits`, and recomputes from the float weights each one
// that could be within `margin` of the maximum.
void rescore_logits(const OutputHead&, const float* x, float logit_offset, float error_scale,
                    float margin, float* logits);

// Returns the sum of a[i] * b[i].
float compute_dot_product(const float* a, const float* b, int64_t count);

}  // namespace wb
