// Embedding and embedding bag lookups.
#pragma once

#include "runtime/packed_weights.h"

namespace wb {

// Writes the pooled, dequantized rows of each bag to out[bags.bag_count][w.k], in parallel. Throws
// std::out_of_range for an index outside [0, w.n).
void run_embedding_bags(const PackedWeights& w, const EmbeddingBags& bags, float* out);

}  // namespace wb
