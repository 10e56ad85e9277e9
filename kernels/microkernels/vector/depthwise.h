// The depthwise convolution microkernel. DepthwiseArgs describes its operands.
#pragma once

#include "microkernels/vector/loops.h"

namespace wb {
namespace {

void accumulate_depthwise(const DepthwiseArgs& shared_args, int64_t first_channel,
                          int64_t channel_count, Matrix<int32_t> accumulators) {
  const DepthwiseArgs args = shared_args;  // copied, because a vector store may alias it
  for_each_vector(channel_count, [&](int64_t column, int lane_count) WB_INLINE_LAMBDA {
    const int64_t channel = first_channel + column;
    // Each pixel is widened once, however many taps read it.
    for (int64_t i = 0; i < args.pixel_pair_count; ++i)
      store(args.scratch + i * kPanelColumns,
            load_bytes(args.indirection[2 * i] + channel, lane_count) |
                shift_left(load_bytes(args.indirection[2 * i + 1] + channel, lane_count), 16));

    for (int64_t first_output = 0; first_output < args.output_count;
         first_output += kDepthwiseOutputTile) {
      Int32Vector sum[kDepthwiseOutputTile];
      const int32_t* inputs[kDepthwiseOutputTile];
      WB_UNROLL
      for (int o = 0; o < kDepthwiseOutputTile; ++o) {
        sum[o] = splat(0);
        inputs[o] = args.scratch + args.output_offsets[first_output + o];
      }
      int64_t pair = 0;
      do {
        const Int32Vector weights = load(args.weights.at(pair, channel).data);
        const int64_t offset = args.tap_offsets[pair];
        WB_UNROLL
        for (int o = 0; o < kDepthwiseOutputTile; ++o)
          sum[o] = dot_int16_pairs(sum[o], load(inputs[o] + offset), weights);
      } while (++pair < args.tap_pair_count);
      WB_UNROLL
      for (int o = 0; o < kDepthwiseOutputTile; ++o)
        store(accumulators.at(first_output + o, column).data, sum[o]);
    }
  });
}

}  // namespace
}  // namespace wb
