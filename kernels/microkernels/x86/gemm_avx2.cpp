// The AVX2 GEMM microkernel, with a register tile of 4 rows by 16 columns. AVX2 has no exact 8-bit
// dot product, because vpmaddubsw saturates at int16. The microkernel uses it only within the bound
// that packing proved (MicrokernelArgs::int16_accumulation_length), and otherwise widens both
// operands to int16.
#include "microkernels/x86/intrinsics.h"

namespace wb {
namespace {

constexpr int kMaxRows = 4;
constexpr int kKBlock = 512;  // elements of k that are widened at a time

WB_INLINE __m256i load(const void* p) { return _mm256_loadu_si256(static_cast<const __m256i*>(p)); }
WB_INLINE void store(void* p, __m256i v) { _mm256_storeu_si256(static_cast<__m256i*>(p), v); }
WB_INLINE __m256i broadcast(const void* p) { return _mm256_set1_epi32(load_int32(p)); }
WB_INLINE void add_to_memory(int32_t* p, __m256i v) { store(p, _mm256_add_epi32(load(p), v)); }

// Stops GCC from reassociating a chain of integer additions, which makes it spill every product.
WB_INLINE __m256i prevent_reassociation(__m256i v) {
#ifdef WB_GCC_ASM_WORKAROUNDS
  asm volatile("" : "+x"(v));
#endif
  return v;
}

// Sums Steps groups of 4 products in int16 registers, then widens the result and adds it to the
// accumulators in memory.
template <int Rows, int Steps>
void accumulate_panel_int16(const MicrokernelArgs& args, int panel, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  const __m256i ones = _mm256_set1_epi16(1);
  const int64_t a_stride = args.a_stride;
  const int8_t* w = args.w + panel * args.panel_stride;
  int32_t* accumulators = args.accumulators + panel * kPanelColumns;
  for (const uint8_t *a = args.a, *end = a + args.k; a < end; a += 4 * Steps) {
    __m256i partial[Rows][2];
    WB_UNROLL
    for (int step = 0; step < Steps; ++step, w += 4 * kPanelColumns) {
      const __m256i weights[2] = {load(w), load(w + 32)};
      prefetcher.prefetch_line();
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const __m256i inputs = broadcast(a + r * a_stride + 4 * step);
        WB_UNROLL
        for (int v = 0; v < 2; ++v) {
          const __m256i pairs = _mm256_maddubs_epi16(inputs, weights[v]);
          partial[r][v] =
              prevent_reassociation(step ? _mm256_add_epi16(partial[r][v], pairs) : pairs);
        }
      }
    }
    WB_UNROLL
    for (int r = 0; r < Rows; ++r) {
      WB_UNROLL
      for (int v = 0; v < 2; ++v)
        add_to_memory(accumulators + r * kStripColumns + 8 * v,
                      _mm256_madd_epi16(partial[r][v], ones));
    }
  }
  shared_prefetcher = prefetcher;
}

// Inputs as int16. For each row, [0] holds the even elements of k and [1] the odd ones.
using WidenedInputs = int16_t[kMaxRows][2][kKBlock / 2];

template <int Rows>
void accumulate_widened_panel(const WidenedInputs& a, const int8_t* w, int k_size, int32_t* out,
                              Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  __m256i accumulators[Rows][2];
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    accumulators[r][0] = load(out + r * kStripColumns);
    accumulators[r][1] = load(out + r * kStripColumns + 8);
  }
  for (int i = 0; i < k_size / 2; i += 2, w += 4 * kPanelColumns) {
    prefetcher.prefetch_line();
    WB_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      __m256i weights[2];
      WB_UNROLL
      for (int v = 0; v < 2; ++v) {
        const __m256i bytes = load(w + 32 * v);
        weights[v] = _mm256_srai_epi16(odd ? bytes : _mm256_slli_epi16(bytes, 8), 8);
      }
      WB_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const __m256i inputs = broadcast(&a[r][odd][i]);
        WB_UNROLL
        for (int v = 0; v < 2; ++v)
          accumulators[r][v] = prevent_reassociation(
              _mm256_add_epi32(accumulators[r][v], _mm256_madd_epi16(inputs, weights[v])));
      }
    }
  }
  WB_UNROLL
  for (int r = 0; r < Rows; ++r) {
    store(out + r * kStripColumns, accumulators[r][0]);
    store(out + r * kStripColumns + 8, accumulators[r][1]);
  }
  shared_prefetcher = prefetcher;
}

template <int Rows>
void accumulate_widened_tile(const MicrokernelArgs& args, Prefetcher& prefetcher) {
  WidenedInputs a;
  for (int64_t k_begin = 0; k_begin < args.k; k_begin += kKBlock) {
    const int k_size = int(scalar_min<int64_t>(kKBlock, args.k - k_begin));
    for (int r = 0; r < Rows; ++r) {
      const uint8_t* row = args.a + r * args.a_stride + k_begin;
      for (int i = 0; i < k_size / 2; ++i) {
        uint16_t pair;
        std::memcpy(&pair, row + 2 * i, 2);
        a[r][0][i] = int16_t(pair & 0xff);
        a[r][1][i] = int16_t(pair >> 8);
      }
    }
    for (int panel = 0; panel < args.panel_count; ++panel)
      accumulate_widened_panel<Rows>(a,
                                     args.w + panel * args.panel_stride + k_begin * kPanelColumns,
                                     k_size, args.accumulators + panel * kPanelColumns, prefetcher);
  }
}

// Implements the contract of MicrokernelArgs. Requires AVX2.
void compute_tile(const MicrokernelArgs& args) {
  Prefetcher prefetcher(args);
  prefetcher.stride /= 2;  // four passes of one prefetch each; the contract assumes two
  dispatch_constant<kMaxRows>(args.row_count, [&](auto row_count) {
    constexpr int Rows = decltype(row_count)::value;
    for (int i = 0; i < Rows * kStripColumns; i += 8)
      store(args.accumulators + i, _mm256_setzero_si256());
    if (args.int16_accumulation_length == 0) return accumulate_widened_tile<Rows>(args, prefetcher);
    for (int panel = 0; panel < args.panel_count; ++panel) {
      if (args.int16_accumulation_length == 8)
        accumulate_panel_int16<Rows, 4>(args, panel, prefetcher);
      if (args.int16_accumulation_length == 4)
        accumulate_panel_int16<Rows, 2>(args, panel, prefetcher);
      if (args.int16_accumulation_length == 2)
        accumulate_panel_int16<Rows, 1>(args, panel, prefetcher);
    }
  });
}

}  // namespace

const Microkernel kAvx2Microkernel{kMaxRows, compute_tile, nullptr, nullptr};

}  // namespace wb
