// Checks the microkernel named on the command line against an int64 reference. It does not link
// torch.
#include <cstdio>
#include <map>
#include <random>
#include <string>

#include "guarded_array.h"
#include "runtime/engine.h"

using namespace wb;

enum FillPattern { kRandom, kMinWeights, kMaxWeights, kZeroInputs };

struct TestCase {
  int row_count, panel_count;
  int64_t k;
  int int16_accumulation_length;
  FillPattern fill;
  bool has_weight_sums;
};

bool check_accumulators(const Microkernel& microkernel, const TestCase& test_case) {
  static std::minstd_rand random;
  const auto [row_count, panel_count, k, int16_accumulation_length, fill, has_weight_sums] =
      test_case;
  const int bound = int16_accumulation_length ? 128 / int16_accumulation_length : 128,
            max_weight = int16_accumulation_length ? bound : 127;
  const int column_count = panel_count * kPanelColumns;
  const int64_t stride = k + 3;
  const GuardedArray<uint8_t> a((row_count - 1) * stride + k);
  const GuardedArray<int8_t> w(column_count * k);
  const GuardedArray<int32_t> accumulators(row_count * kStripColumns), weight_sums(column_count);
  for (auto& x : accumulators) x = -1;
  for (auto& x : a) x = uint8_t(fill == kRandom ? random() : fill == kZeroInputs ? 0 : 255);
  for (auto& x : w)
    x = int8_t(fill == kRandom       ? int(random() % (bound + max_weight + 1)) - bound
               : fill == kMaxWeights ? max_weight
                                     : -bound);
  const auto get_weight = [&](int c, int64_t i) {
    return w[(c / kPanelColumns * test_case.k + i / 4 * 4) * kPanelColumns + c % kPanelColumns * 4 +
             i % 4];
  };
  for (int c = 0; c < column_count; ++c)
    for (int64_t i = 0; i < k; ++i) weight_sums[c] += get_weight(c, i);

  if (microkernel.configure_thread) microkernel.configure_thread();
  microkernel.compute_tile({a.begin(), stride, row_count, w.begin(), kPanelColumns * k, panel_count,
                            k, int16_accumulation_length, w.begin(), 64, accumulators.begin(),
                            has_weight_sums ? weight_sums.begin() : nullptr});
  if (microkernel.release_thread) microkernel.release_thread();

  for (int r = 0; r < row_count; ++r) {
    for (int c = 0; c < column_count; ++c) {
      int64_t expected = 0;
      for (int64_t i = 0; i < k; ++i) expected += a[r * stride + i] * get_weight(c, i);
      if (accumulators[r * kStripColumns + c] == expected) continue;
      std::printf(
          "mismatch: row_count %d, panel_count %d, k %d, int16_accumulation_length %d, fill %d, "
          "has_weight_sums %d\n",
          row_count, panel_count, int(k), int16_accumulation_length, int(fill),
          int(has_weight_sums));
      return false;
    }
  }
  return true;
}

// Returns null if this CPU does not support the microkernel.
const Microkernel* find_microkernel(const std::string& name) {
#ifdef WB_EMULATE
  const std::map<std::string, const Microkernel*> microkernels{
      {"portable", &kPortableMicrokernel},
      {"avx2", &kAvx2Microkernel},
      {"avx-vnni", &kAvxVnniMicrokernel},
      {"avx512-vnni", &kAvx512VnniMicrokernel},
      {"amx", &kAmxMicrokernel}};
  return microkernels.at(name);
#else
  const std::map<std::string, EngineId> ids{
      {"neon", kNeon}, {"dotprod", kDotprod}, {"i8mm", kI8mm}};
  const EngineId id = ids.at(name);
  return get_engine_support(id) == kUnsupportedByCpu ? nullptr : select_engine(id).microkernel;
#endif
}

int main(int, char** arguments) {
  const Microkernel* microkernel = find_microkernel(arguments[1]);
  if (!microkernel) return std::puts("not on this CPU"), 0;
  int pass_count = 0, case_count = 0;
  const auto run_case = [&](const TestCase& test_case) {
    ++case_count, pass_count += check_accumulators(*microkernel, test_case);
  };
  for (FillPattern fill : {kRandom, kMinWeights, kMaxWeights, kZeroInputs}) {
    for (int row_count = 1; row_count <= microkernel->max_rows; ++row_count)
      for (int panel_count = 1; panel_count <= kPanelsPerStrip; ++panel_count)
        run_case({row_count, panel_count, 16 * (1 + case_count % 9), 0, fill,
                  (row_count + panel_count) % 2 == 0});
    for (int int16_accumulation_length : {0, 2, 4, 8})
      for (int64_t k : {int64_t{1040}, kMaxK})
        run_case({scalar_min(microkernel->max_rows, 5), 1, k, int16_accumulation_length, fill,
                  int16_accumulation_length == 2});
    run_case({1, 1, kMaxK, 0, fill, true});
    run_case({microkernel->max_rows, 2, 2064, 0, fill, true});
  }
  std::printf("%d of %d exact\n", pass_count, case_count);
  return pass_count != case_count;
}
