// Linear layers fused with the norms, activation and residual around them.
#pragma once

#include <vector>

#include "operators/attention.h"
#include "operators/linear.h"

namespace wb {

// Runs each layer on norm(x), or on x if `norm` is null.
void run_projections(const std::vector<LinearLayer>& layers, const NormParams* norm,
                     Matrix<const float> x, int64_t row_count);

// The first column of the queries, keys and values in a row that holds all three.
struct QkvColumns {
  int64_t query, key, value;
};

// Runs attention on the concatenated outputs of `layers` on norm(x). The heads in `args` give only
// shapes. If the batch divides evenly among the threads, the projections stay in cache.
void run_self_attention(const std::vector<PackedWeights>& layers, const NormParams* norm,
                        Matrix<const float> x, const AttentionArgs& args, QkvColumns columns,
                        float* out);

// down(activation(up(x)) * gate(x)) + residual, with a norm on the input if `norm_first` and
// otherwise on the output. Any pointer may be null.
struct DenseBlock {
  const PackedWeights *up, *gate, *down;
  Activation activation;
  const float* residual;
  const NormParams* norm;
  bool norm_first;
};

void run_dense_block(const VectorKernels& kernels, const DenseBlock& block, Matrix<const float> x,
                     int64_t row_count, Matrix<float> out);

}  // namespace wb
