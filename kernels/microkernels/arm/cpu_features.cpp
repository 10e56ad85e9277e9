#include "microkernels/arm/cpu_features.h"

#if defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace wb {
namespace {

#if defined(__linux__)
ArmFeatures detect_features() {
  constexpr int kDotprodBit = 20, kI8mmBit = 13;  // older C libraries have no names for these
  return {bool(getauxval(AT_HWCAP) >> kDotprodBit & 1), bool(getauxval(AT_HWCAP2) >> kI8mmBit & 1)};
}
#elif defined(__APPLE__)
bool has_feature(const char* feature) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(feature, &value, &size, nullptr, 0) == 0 && value;
}

ArmFeatures detect_features() {
  return {has_feature("hw.optional.arm.FEAT_DotProd"), has_feature("hw.optional.arm.FEAT_I8MM")};
}
#else
ArmFeatures detect_features() { return {}; }
#endif

}  // namespace

const ArmFeatures& get_arm_features() {
  static const ArmFeatures features = detect_features();
  return features;
}

}  // namespace wb
