#include "operators/recurrent.h"

#include <numeric>

#include "operators/linear.h"

namespace wb {

void run_recurrent(const PackedWeights& w, const float* input_gates,
                   const std::vector<int64_t>& batch_sizes, bool reverse, float* h, float* c,
                   float* out) {
  if (batch_sizes.empty()) return;
  const VectorKernels& kernels = *w.engine.vector_kernels;
  const int64_t hidden_size = w.k, gate_width = w.n, step_count = int64_t(batch_sizes.size());
  std::vector<int64_t> step_offsets(step_count);
  std::exclusive_scan(batch_sizes.begin(), batch_sizes.end(), step_offsets.begin(), int64_t{0});
  const Buffer<float> hidden_gates(batch_sizes[0] * gate_width);

  const auto run_samples = [&](Span thread_samples) {
    for (int64_t i = 0; i < step_count; ++i) {
      const int64_t step = reverse ? step_count - 1 - i : i, first_sample = thread_samples.begin;
      const int64_t sample_count = std::min(thread_samples.end, batch_sizes[step]) - first_sample;
      if (sample_count <= 0) continue;
      run_linear(w, {h + first_sample * hidden_size, hidden_size}, sample_count,
                 {&hidden_gates[first_sample * gate_width], gate_width});
      parallel_for(sample_count, 4 * hidden_size, [&](Span samples) {
        for (int64_t s = first_sample + samples.begin; s < first_sample + samples.end; ++s) {
          const float* sample_gates = input_gates + (step_offsets[step] + s) * gate_width;
          if (c)
            kernels.update_lstm_state(sample_gates, &hidden_gates[s * gate_width], hidden_size,
                                      h + s * hidden_size, c + s * hidden_size);
          else
            kernels.update_gru_state(sample_gates, &hidden_gates[s * gate_width], hidden_size,
                                     h + s * hidden_size);
          std::copy_n(h + s * hidden_size, hidden_size,
                      out + (step_offsets[step] + s) * hidden_size);
        }
      });
    }
  };
  // If the weights fit in each thread's cache, each thread runs all steps for its own samples, with
  // no synchronization between steps.
  const bool partition_samples = w.input_mode != kPerTensor &&
                                 batch_sizes[0] >= SerialScope::get_available_threads() &&
                                 w.get_panel_count() * w.get_panel_bytes() <= kMaxCachedWeightBytes;
  if (!partition_samples) return run_samples({0, batch_sizes[0]});
  parallel_for(batch_sizes[0], step_count * 4 * hidden_size, [&](Span thread_samples) {
    const SerialScope serial_scope;
    run_samples(thread_samples);
  });
}

}  // namespace wb
