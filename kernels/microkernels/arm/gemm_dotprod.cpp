// The GEMM microkernel for the dot product extension. sdot has no unsigned operand, so 128 is
// subtracted from each input as it is loaded.
#include "microkernels/arm/gemm_dot.h"

namespace wb {
namespace {

struct Sdot {
  static constexpr InputShift kInputShift = InputShift::kBy128;
  static WB_INLINE int8x16_t load_inputs(const uint8_t* p) {
    return vreinterpretq_s8_u8(veorq_u8(vld1q_u8(p), vdupq_n_u8(0x80)));
  }
  template <int Group>
  static WB_INLINE int32x4_t dot(int32x4_t accumulators, int8x16_t weights, int8x16_t inputs) {
    return vdotq_laneq_s32(accumulators, weights, inputs, Group);
  }
};

}  // namespace

// Implements the contract of MicrokernelArgs. Requires FEAT_DotProd.
const Microkernel kDotprodMicrokernel{kMaxMicrokernelRows, compute_tile_in_blocks<DotKernel<Sdot>>,
                                      nullptr, nullptr};

}  // namespace wb
