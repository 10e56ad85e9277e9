#pragma once

namespace wb {

// Instruction sets that both this CPU and the operating system support.
struct X86Features {
  bool avx2, avx_vnni, avx512_vnni, amx;
};

const X86Features& get_x86_features();

}  // namespace wb
