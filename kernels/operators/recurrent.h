// LSTM and GRU layers.
#pragma once

#include <vector>

#include "runtime/packed_weights.h"

namespace wb {

// Runs one direction of an LSTM, or of a GRU if `c` is null. `w` is the hidden-to-hidden layer.
// Step t reads the next batch_sizes[t] rows of `input_gates`, the projected input, and writes the
// same rows of `out`. `batch_sizes` must not increase. h and c are updated in place.
void run_recurrent(const PackedWeights& w, const float* input_gates,
                   const std::vector<int64_t>& batch_sizes, bool reverse, float* h, float* c,
                   float* out);

}  // namespace wb
