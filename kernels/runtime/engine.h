// Engine selection. An engine is one GEMM microkernel and one set of vector kernels.
#pragma once

#include "microkernels/microkernel.h"
#include "microkernels/vector_kernels.h"

namespace wb {

// Packed buffers store these ids, and workbench/engines/cpu/ lists the engine names in the same
// order. Within a CPU architecture, a higher id is faster.
enum EngineId {
  kPortable,
  kAvx2,
  kAvxVnni,
  kAvx512Vnni,
  kAmx,
  kNeon,
  kDotprod,
  kI8mm,
  kEngineCount
};

enum EngineSupport { kSupported, kNotCompiled, kUnsupportedByCpu };

struct Engine {
  const Microkernel* microkernel;
  const VectorKernels* vector_kernels;
};

EngineSupport get_engine_support(int64_t id);

// Returns engine `id` if this CPU supports it, and otherwise the fastest supported engine. All
// engines give the same bits, so weights that were packed on another machine remain valid.
Engine select_engine(int64_t id);

inline Engine select_best_engine() { return select_engine(-1); }

}  // namespace wb
