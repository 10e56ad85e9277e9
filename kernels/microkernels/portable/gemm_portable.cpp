// The portable GEMM microkernel: standard C++, with loops that compilers auto-vectorize.
#include "microkernels/microkernel.h"

namespace wb {
namespace {

constexpr int kMaxRows = 8;
constexpr int kKBlock = 256;

// Implements the contract of MicrokernelArgs. Runs on any CPU.
void compute_tile(const MicrokernelArgs& args) {
  const int column_count = args.panel_count * kPanelColumns;
  for (int r = 0; r < args.row_count; ++r)
    for (int c = 0; c < column_count; ++c) args.accumulators[r * kStripColumns + c] = 0;

  int16_t a[kMaxRows][kKBlock], w[kKBlock];
  for (int64_t k_begin = 0; k_begin < args.k; k_begin += kKBlock) {
    const int k_size = int(scalar_min<int64_t>(kKBlock, args.k - k_begin));
    for (int r = 0; r < args.row_count; ++r)
      for (int i = 0; i < k_size; ++i) a[r][i] = args.a[r * args.a_stride + k_begin + i];
    for (int c = 0; c < column_count; ++c) {
      const int8_t* column = args.w + c / kPanelColumns * args.panel_stride +
                             k_begin * kPanelColumns + c % kPanelColumns * 4;
      for (int i = 0; i < k_size; i += 4)
        for (int j = 0; j < 4; ++j) w[i + j] = column[i * kPanelColumns + j];
      for (int r = 0; r < args.row_count; ++r) {
        int32_t sum = 0;
        for (int i = 0; i < k_size; ++i) sum += a[r][i] * w[i];
        args.accumulators[r * kStripColumns + c] += sum;
      }
    }
  }
}

}  // namespace

const Microkernel kPortableMicrokernel{kMaxRows, compute_tile, nullptr, nullptr};

}  // namespace wb
