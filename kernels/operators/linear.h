// Linear layers.
#pragma once

#include <functional>

#include "operators/gemm.h"

namespace wb {

struct LinearLayer {
  const PackedWeights* w;
  Matrix<float> out;
};

// Receives each block of the last layer's output, on the thread that wrote it. If all layers have
// the same width, the same block of the other outputs is complete too.
using PostGemmCallback = std::function<void(Span row_count, Span columns)>;

// Computes out = x @ w.T + bias for each layer, in parallel. Layers with the same input
// quantization share one quantization pass. `post_gemm` may be null.
void run_linear_layers(const LinearLayer* layers, int64_t layer_count, Matrix<const float> x,
                       int64_t row_count, const PostGemmCallback& post_gemm);

inline void run_linear(const PackedWeights& w, Matrix<const float> x, int64_t row_count,
                       Matrix<float> out) {
  const LinearLayer layer{&w, out};
  run_linear_layers(&layer, 1, x, row_count, nullptr);
}

}  // namespace wb
