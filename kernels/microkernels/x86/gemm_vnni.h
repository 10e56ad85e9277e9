// The vpdpbusd loop, for either register width.
#pragma once

#include "microkernels/x86/intrinsics.h"

namespace wb {
namespace {

// Computes Rows rows by Panels panels, starting at `first_panel`, and overwrites their
// accumulators. Issues Prefetches prefetches for every 4 elements of k. Isa provides Register,
// kColumns (its int32 lane count), setzero, load, broadcast, dpbusd and store.
template <class Isa, int Rows, int Panels, int Prefetches>
void compute_vnni_tile(const MicrokernelArgs& args, int first_panel,
                       Prefetcher& shared_prefetcher) {
  constexpr int kVectorsPerPanel = kPanelColumns / Isa::kColumns,
                kVectors = Panels * kVectorsPerPanel;
  typename Isa::Register accumulators[Rows][kVectors];
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    WB_UNROLL
    for (int v = 0; v < kVectors; ++v) accumulators[r][v] = Isa::setzero();
  }

  Prefetcher prefetcher = shared_prefetcher;
  const int64_t a_stride = args.a_stride, panel_stride = args.panel_stride;
  const int8_t* w = args.w + first_panel * panel_stride;
  const uint8_t *a = args.a, *end = a + args.k;
  do {
    typename Isa::Register weights[kVectors];
    WB_UNROLL
    for (int v = 0; v < kVectors; ++v)
      weights[v] = Isa::load(w + v / kVectorsPerPanel * panel_stride +
                             v % kVectorsPerPanel * Isa::kColumns * 4);
    WB_UNROLL
    for (int i = 0; i < Prefetches; ++i) prefetcher.prefetch_line();
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const auto inputs = Isa::broadcast(load_int32(a + r * a_stride));
      WB_UNROLL
      for (int v = 0; v < kVectors; ++v)
        accumulators[r][v] = Isa::dpbusd(accumulators[r][v], inputs, weights[v]);
    }
    w += 4 * kPanelColumns;
  } while ((a += 4) < end);
  shared_prefetcher = prefetcher;

  int32_t* out = args.accumulators + first_panel * kPanelColumns;
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    WB_UNROLL
    for (int v = 0; v < kVectors; ++v)
      Isa::store(out + r * kStripColumns + v * Isa::kColumns, accumulators[r][v]);
  }
}

}  // namespace
}  // namespace wb
