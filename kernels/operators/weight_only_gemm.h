// The weight-only GEMM driver: quantized weights, float inputs.
#pragma once

#include "runtime/buffer.h"
#include "runtime/packed_weights.h"

namespace wb {

// Holds up to `capacity` rows of a layer's input, in the form that WeightBlock requires.
class WeightOnlyInput {
 public:
  WeightOnlyInput(const PackedWeights& w, int64_t capacity);

  void load_rows(Matrix<const float> x, int64_t row_count);
  // Writes the loaded rows times `panels` of `w`, plus the bias. `out` points at the first column
  // of those panels. `w` must have the same input quantization as the constructor's layer.
  void run_gemm(const PackedWeights& w, Span panels, Matrix<float> out) const;

 private:
  const PackedWeights& w_;
  const int64_t k_block_, stride_;
  Buffer<float> inputs_, input_sums_, accumulators_, unpacked_weights_, products_;
  int64_t row_count_ = 0;
};

}  // namespace wb
