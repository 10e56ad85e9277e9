#pragma once

namespace wb {

// Extensions that both this CPU and the operating system support. Every 64-bit ARM has NEON.
struct ArmFeatures {
  bool dotprod, i8mm;
};

const ArmFeatures& get_arm_features();

}  // namespace wb
