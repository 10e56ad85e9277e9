#include "runtime/engine.h"

#ifdef WB_AVX2
#include "microkernels/x86/cpu_features.h"
#endif
#ifdef WB_NEON
#include "microkernels/arm/cpu_features.h"
#endif

namespace wb {
namespace {

struct EngineEntry {
  Engine engine;
  bool is_supported_by_cpu;
};

EngineEntry get_engine_entry(int64_t id) {
  switch (id) {
    case kPortable:
      return {{&kPortableMicrokernel, &kPortableVectorKernels}, true};
#ifdef WB_AVX2
    case kAvx2:
      return {{&kAvx2Microkernel, &kAvx2VectorKernels}, get_x86_features().avx2};
#endif
#ifdef WB_AVX_VNNI
    case kAvxVnni:
      return {{&kAvxVnniMicrokernel, &kAvx2VectorKernels}, get_x86_features().avx_vnni};
#endif
#ifdef WB_AVX512_VNNI
    case kAvx512Vnni:
      return {{&kAvx512VnniMicrokernel, &kAvx512VectorKernels}, get_x86_features().avx512_vnni};
#endif
#ifdef WB_AMX
    case kAmx:
      return {{&kAmxMicrokernel, &kAvx512VectorKernels}, get_x86_features().amx};
#endif
#ifdef WB_NEON
    case kNeon:
      return {{&kNeonMicrokernel, &kNeonVectorKernels}, true};
#endif
#ifdef WB_DOTPROD
    case kDotprod:
      return {{&kDotprodMicrokernel, &kNeonVectorKernels}, get_arm_features().dotprod};
#endif
#ifdef WB_I8MM
    case kI8mm:
      return {{&kI8mmMicrokernel, &kNeonVectorKernels}, get_arm_features().i8mm};
#endif
    default:
      return {};
  }
}

}  // namespace

EngineSupport get_engine_support(int64_t id) {
  const EngineEntry entry = get_engine_entry(id);
  if (!entry.engine.microkernel) return kNotCompiled;
  return entry.is_supported_by_cpu ? kSupported : kUnsupportedByCpu;
}

Engine select_engine(int64_t id) {
  EngineEntry entry = get_engine_entry(id);
  for (id = kEngineCount - 1; !entry.is_supported_by_cpu; --id) entry = get_engine_entry(id);
  return entry.engine;
}

}  // namespace wb
