// LSTM and GRU cells.
#pragma once

#include "microkernels/vector/transcendental.h"

namespace wb {
namespace {

void update_lstm_state(const float* input_gates, const float* hidden_gates, int64_t hidden_size,
                       float* h, float* c) {
  for_each_vector(hidden_size, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const auto sum_gate = [&](int index) WB_INLINE_LAMBDA {
      return load(input_gates + index * hidden_size + i, lane_count) +
             load(hidden_gates + index * hidden_size + i, lane_count);
    };
    const FloatVector cell =
        sigmoid(sum_gate(1)) * load(c + i, lane_count) + sigmoid(sum_gate(0)) * tanh(sum_gate(2));
    store(c + i, cell, lane_count);
    store(h + i, sigmoid(sum_gate(3)) * tanh(cell), lane_count);
  });
}

void update_gru_state(const float* input_gates, const float* hidden_gates, int64_t hidden_size,
                      float* h) {
  for_each_vector(hidden_size, [&](int64_t i, int lane_count) WB_INLINE_LAMBDA {
    const auto load_gate = [&](const float* gates, int index) WB_INLINE_LAMBDA {
      return load(gates + index * hidden_size + i, lane_count);
    };
    const FloatVector reset = sigmoid(load_gate(input_gates, 0) + load_gate(hidden_gates, 0));
    const FloatVector update = sigmoid(load_gate(input_gates, 1) + load_gate(hidden_gates, 1));
    const FloatVector candidate =
        tanh(load_gate(input_gates, 2) + reset * load_gate(hidden_gates, 2));
    store(h + i, candidate + update * (load(h + i, lane_count) - candidate), lane_count);
  });
}

}  // namespace
}  // namespace wb
