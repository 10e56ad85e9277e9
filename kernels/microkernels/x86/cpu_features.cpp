#include "microkernels/x86/cpu_features.h"

#include <cstdint>

#ifdef _MSC_VER
#include <immintrin.h>
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace wb {
namespace {

struct CpuidRegisters {
  uint32_t eax, ebx, ecx, edx;
};

CpuidRegisters cpuid(uint32_t leaf, uint32_t subleaf) {
#ifdef _MSC_VER
  int registers[4];
  __cpuidex(registers, int(leaf), int(subleaf));
  return {uint32_t(registers[0]), uint32_t(registers[1]), uint32_t(registers[2]),
          uint32_t(registers[3])};
#else
  CpuidRegisters registers;
  __cpuid_count(leaf, subleaf, registers.eax, registers.ebx, registers.ecx, registers.edx);
  return registers;
#endif
}

// The register files that the operating system saves on a context switch.
uint32_t read_xcr0() {
#ifdef _MSC_VER
  return uint32_t(_xgetbv(0));
#else
  uint32_t low, high;
  asm("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

// On Linux a tile instruction raises SIGILL until the process has asked for the tile state.
bool request_amx_permission() {
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return true;
#endif
}

template <int... Bits>
bool has_bits(uint32_t word) {
  return ((word >> Bits & 1) && ...);
}

X86Features detect_features() {
  X86Features features{};
  if (cpuid(0, 0).eax < 7 || !has_bits<12, 27, 28>(cpuid(1, 0).ecx))
    return features;  // FMA, OSXSAVE, AVX
  const uint32_t xcr0 = read_xcr0();
  const CpuidRegisters extended = cpuid(7, 0);
  features.avx2 = has_bits<1, 2>(xcr0) && has_bits<5>(extended.ebx);
  features.avx_vnni = features.avx2 && extended.eax >= 1 && has_bits<4>(cpuid(7, 1).eax);
  features.avx512_vnni = features.avx2 && has_bits<5, 6, 7>(xcr0) &&
                         has_bits<16, 17, 30, 31>(extended.ebx) &&  // F, DQ, BW, VL
                         has_bits<11>(extended.ecx);
  features.amx = features.avx512_vnni && has_bits<17, 18>(xcr0) && has_bits<24, 25>(extended.edx) &&
                 request_amx_permission();
  return features;
}

}  // namespace

const X86Features& get_x86_features() {
  static const X86Features features = detect_features();
  return features;
}

}  // namespace wb
